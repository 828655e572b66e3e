"""A client that takes sandboxes through their whole life, and builds templates."""

import asyncio
import hashlib
import io
import itertools
import tarfile
import time
import uuid
from contextlib import suppress
from types import MappingProxyType

from tests.chaos import location_probe
from tests.chaos.clients.caller import TIMEOUT_S, Caller

MEMORY, DISK = "/dev/shm/written", "/var/tmp/written"
# There is no sync first, because that would hide an upload that was not durable.
_DROP_PAGE_CACHE = {"shell": "echo 1 > /proc/sys/vm/drop_caches", "user": "root"}
HOST_LOSSES = ("worker_lost", "vm_lost")
_RECIPE = {"image": "base", "ready": ": > built", "timeout_s": 90}


class SandboxLost(Exception):
    """The sandbox went with a worker that was destroyed."""


def _content_of(path):
    return hashlib.shake_128(path.encode()).digest(20_000)


def _whole_files(folder, archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        found = {f"{folder}/{each.name}": tar.extractfile(each) for each in tar if each.isfile()}
        return {path for path, file in found.items() if file.read() == _content_of(path)}


class SandboxUser(Caller):
    STEPS = MappingProxyType(
        {
            "write": 8,
            "read": 5,
            "pause": 2,
            "suspend": 4,
            "snapshot": 2,
            "fork": 1,
            "cancel": 1,
            "build_from_sandbox": 1,
            "build_from_recipe": 1,
        }
    )
    """How often it takes each step."""
    LENGTH = 40
    """How many steps it takes with one sandbox."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._names = itertools.count()
        self._template = f"chaos-{uuid.uuid4().hex[:8]}"

    async def run(self, stop):
        while not stop.is_set():
            await self._live(stop)
            await self._call("DELETE", f"/templates/{self._template}")

    async def _live(self, stop, **options):
        """One sandbox's life."""
        body = {
            "on_worker_lost": self._random.choice(("fail", "restore")),
            "network": location_probe.POLICY,
            "queue_timeout_s": 120,
        }
        if (created := await self._operate("POST", "/sandboxes", body | options)) is None:
            self._observed.errors.append(f"a create with {options} was refused")
            await asyncio.sleep(5)
            return
        with suppress(SandboxLost):
            if created["state"] == "succeeded":
                await self._use(created["sandbox_id"], body["on_worker_lost"], stop)
        await self._delete(created["sandbox_id"])

    async def _delete(self, sandbox_id):
        await self._operate("DELETE", f"/sandboxes/{sandbox_id}")
        listed = await self._call("GET", "/snapshots", params={"sandbox_id": sandbox_id})
        for snapshot in listed.json()["items"]:
            await self._operate("DELETE", f"/snapshots/{snapshot['id']}")

    async def _use(self, sandbox_id, on_worker_lost, stop):
        await self._start_probe(sandbox_id)
        await self._write(sandbox_id)
        if on_worker_lost == "restore":
            await self._snapshot(sandbox_id)
        steps = self._random.choices(list(self.STEPS), list(self.STEPS.values()), k=self.LENGTH)
        for step in steps:
            await getattr(self, f"_{step}")(sandbox_id)
            await asyncio.sleep(self._random.uniform(0, 1.5))
            if stop.is_set():
                break
        await self._read(sandbox_id)

    async def _start_probe(self, sandbox_id):
        script = {"shell": location_probe.SCRIPT}
        await self._call_sandbox(sandbox_id, "POST", "commands", json=script)

    async def _write(self, sandbox_id):
        for folder in (MEMORY, DISK):
            self._observed.writes.append(await self._upload(sandbox_id, folder))

    async def _read(self, sandbox_id):
        began_at = time.time()
        paths = await self._download(sandbox_id, MEMORY, DISK)
        self._observed.reads.append((sandbox_id, paths, began_at, time.time()))

    async def _upload(self, sandbox_id, folder):
        path = f"{folder}/{next(self._names)}"
        options = {"params": {"path": path}, "content": _content_of(path)}
        await self._call_sandbox(sandbox_id, "PUT", "files", **options)
        return sandbox_id, path, time.time()

    async def _download(self, sandbox_id, *folders):
        """The paths in these folders that hold what was written."""
        paths, options = set(), {"json": _DROP_PAGE_CACHE, "params": {"wait": 15}}
        await self._call_sandbox(sandbox_id, "POST", "commands", **options)
        for folder in folders:
            answer = await self._call_sandbox(sandbox_id, "GET", "archive", params={"path": folder})
            if answer.is_success:
                paths |= _whole_files(folder, answer.content)
        return paths

    async def _pause(self, sandbox_id):
        await self._operate("POST", f"/sandboxes/{sandbox_id}/pause")

    async def _suspend(self, sandbox_id):
        await self._operate("POST", f"/sandboxes/{sandbox_id}/suspend")
        await self._read(sandbox_id)

    async def _snapshot(self, sandbox_id):
        await self._operate("POST", f"/sandboxes/{sandbox_id}/snapshots")

    async def _fork(self, sandbox_id):
        asked_at = time.time()
        fork = await self._operate("POST", f"/sandboxes/{sandbox_id}/fork", {"queue_timeout_s": 5})
        result = (fork or {}).get("result") or {"sandbox_ids": [], "errors": []}
        for child in result["sandbox_ids"]:
            self._observed.parents[child] = sandbox_id, asked_at
            with suppress(SandboxLost):
                await self._read(child)
        for child in result["sandbox_ids"] + [each["sandbox_id"] for each in result["errors"]]:
            await self._delete(child)

    async def _cancel(self, sandbox_id):
        """Cancels a pause, which is usually still queued behind a snapshot."""
        snapshot = await self._begin("POST", f"/sandboxes/{sandbox_id}/snapshots")
        pause = await self._begin("POST", f"/sandboxes/{sandbox_id}/pause")
        await self._try_to_cancel(pause)
        await self._finish(snapshot)
        await self._finish(pause)

    async def _build_from_sandbox(self, sandbox_id):
        """A sandbox that starts from the new version must have all that was written before."""
        asked_at = time.time()
        if version := await self._build({"sandbox_id": sandbox_id}):
            body = {"template": f"{self._template}:{version}", "queue_timeout_s": 5}
            if (created := await self._operate("POST", "/sandboxes", body)) is None:
                self._observed.errors.append(f"a create from the version {version} was refused")
                return
            self._observed.parents[created["sandbox_id"]] = sandbox_id, asked_at
            with suppress(SandboxLost):
                if created["state"] == "succeeded":
                    await self._read(created["sandbox_id"])
            await self._delete(created["sandbox_id"])

    async def _build_from_recipe(self, _sandbox_id):
        await self._build(_RECIPE)

    async def _build(self, body):
        """Returns the new version's id, if there is one. A third of the builds get a cancel."""
        build = await self._begin("POST", f"/templates/{self._template}/builds", body)
        if self._random.random() < 1 / 3:
            await asyncio.sleep(self._random.uniform(0, 2))
            await self._try_to_cancel(build)
        build = await self._finish(build)
        return build["result"]["version"] if build and build["state"] == "succeeded" else None

    async def _try_to_cancel(self, operation):
        if operation:
            answer = await self._call("POST", f"/operations/{operation['id']}/cancel")
            if answer.is_success:
                self._observed.canceled.add(operation["id"])

    async def _call_sandbox(self, sandbox_id, method, path, **options):
        """Retries, since the sandbox must come back unless its worker was destroyed."""
        path, deadline = f"/sandboxes/{sandbox_id}/{path}", time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            answer = await self._call(method, path, **options)
            if answer.is_success or answer.json()["code"] == "file_not_found":
                return answer
            info = (await self._call("GET", f"/sandboxes/{sandbox_id}")).json()
            if info["state"] == "paused" or info["cause"] == "region_lost":
                await self._operate("POST", f"/sandboxes/{sandbox_id}/wake")
            elif info["state"] == "failed":
                destroyed = [each for fleet in self._fleets for each in fleet.destroyed]
                is_destroyed = any(f"{each}," in info["message"] for each in destroyed)
                will_restore = info["on_worker_lost"] == "restore" and info["newest_snapshot_id"]
                if info["cause"] not in HOST_LOSSES or (is_destroyed and not will_restore):
                    raise SandboxLost
                if not will_restore and self._is_rebooted(sandbox_id):
                    await self._boot(sandbox_id)
            await asyncio.sleep(0.5)
        self._observed.errors.append(f"{sandbox_id} did not come back: {answer.text}")
        raise SandboxLost

    def _is_rebooted(self, sandbox_id):
        """A VM whose worker is only cut off comes back by itself, with its memory."""
        booted_at = max((at for each, at in self._observed.boots if each == sandbox_id), default=0)
        return any(each.rebooted.get(sandbox_id, 0) > booted_at for each in self._fleets)

    async def _boot(self, sandbox_id):
        wake = await self._operate("POST", f"/sandboxes/{sandbox_id}/wake", {"memory": False})
        if wake and wake["state"] == "succeeded":
            self._observed.boots.append((sandbox_id, time.time()))
            await self._start_probe(sandbox_id)
