"""Clients that use sandboxes through either api, and record every answer for the checker."""

import asyncio
import hashlib
import io
import itertools
import json
import tarfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from httpx_sse import aconnect_sse

from tests.chaos import location_probe

MEMORY, DISK = "/dev/shm/written", "/var/tmp/written"
# There is no sync first, because that would hide an upload that was not durable.
_DROP_PAGE_CACHE = {"shell": "echo 1 > /proc/sys/vm/drop_caches", "user": "root"}
HOST_LOSSES = ("worker_lost", "vm_lost")
_TIMEOUT_S = 240
_STEPS = {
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
_RECIPE = {"image": "base", "ready": ": > built", "timeout_s": 90}


@dataclass
class Observations:
    operations: set = field(default_factory=set)
    """The ids of the accepted operations."""
    canceled: set = field(default_factory=set)
    """The ids of the operations whose cancel was acknowledged."""
    writes: list = field(default_factory=list)
    """Sandbox, path, and when it was acknowledged."""
    reads: list = field(default_factory=list)
    """Sandbox, the paths that held what was written, and when it began and ended."""
    parents: dict = field(default_factory=dict)
    """For a sandbox that was forked or built from another: that one, and the request's time."""
    boots: list = field(default_factory=list)
    """Sandbox, and when it ran again from its disk alone."""
    errors: list = field(default_factory=list)
    streams: list = field(default_factory=list)
    """For each subscriber, the ids of the events that it got."""


class SandboxLost(Exception):
    """The sandbox went with a worker that was destroyed."""


def _content_of(path):
    return hashlib.shake_128(path.encode()).digest(20_000)


def _whole_files(folder, archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        found = {f"{folder}/{each.name}": tar.extractfile(each) for each in tar if each.isfile()}
        return {path for path, file in found.items() if file.read() == _content_of(path)}


class Client:
    def __init__(self, fleet, http, observed, random):
        self._fleet, self._http, self._observed, self._random = fleet, http, observed, random
        self._names = itertools.count()
        self._template = f"chaos-{uuid.uuid4().hex[:8]}"

    async def run(self, stop):
        while not stop.is_set():
            body = {
                "on_worker_lost": self._random.choice(("fail", "restore")),
                "network": location_probe.POLICY,
                "queue_timeout_s": 120,
            }
            created = await self._operate("POST", "/sandboxes", body)
            with suppress(SandboxLost):
                if created["state"] == "succeeded":
                    await self._use(created["sandbox_id"], body["on_worker_lost"], stop)
            await self.delete(created["sandbox_id"])
            await self._call("DELETE", f"/templates/{self._template}")

    async def delete(self, sandbox_id):
        await self._operate("DELETE", f"/sandboxes/{sandbox_id}")
        listed = await self._call("GET", "/snapshots", params={"sandbox_id": sandbox_id})
        for snapshot in listed.json()["items"]:
            await self._operate("DELETE", f"/snapshots/{snapshot['id']}")

    async def subscribe(self):
        self._observed.streams.append(seen := [])
        last = {}
        while True:
            url = f"{self._random.choice(self._fleet.urls)}/v1/events"
            with suppress(httpx.HTTPError):
                async with aconnect_sse(self._http, "GET", url, headers=dict(last)) as source:
                    async for event in source.aiter_sse():
                        if event.data and event.event != "error":
                            seen.append(json.loads(event.data)["id"])
                            last = {"Last-Event-ID": event.id}
            await asyncio.sleep(0.2)

    async def _use(self, sandbox_id, on_worker_lost, stop):
        await self._call_sandbox(
            sandbox_id, "POST", "commands", json={"shell": location_probe.SCRIPT}
        )
        await self._write(sandbox_id)
        if on_worker_lost == "restore":
            await self._snapshot(sandbox_id)
        for step in self._random.choices(list(_STEPS), list(_STEPS.values()), k=40):
            await getattr(self, f"_{step}")(sandbox_id)
            await asyncio.sleep(self._random.uniform(0, 1.5))
            if stop.is_set():
                break
        await self._read(sandbox_id)

    async def _write(self, sandbox_id):
        name = next(self._names)
        for path in (f"{MEMORY}/{name}", f"{DISK}/{name}"):
            options = {"params": {"path": path}, "content": _content_of(path)}
            await self._call_sandbox(sandbox_id, "PUT", "files", **options)
            self._observed.writes.append((sandbox_id, path, time.time()))

    async def _read(self, sandbox_id):
        began_at, paths = time.time(), set()
        options = {"json": _DROP_PAGE_CACHE, "params": {"wait": 15}}
        await self._call_sandbox(sandbox_id, "POST", "commands", **options)
        for folder in (MEMORY, DISK):
            answer = await self._call_sandbox(sandbox_id, "GET", "archive", params={"path": folder})
            if answer.is_success:
                paths |= _whole_files(folder, answer.content)
        self._observed.reads.append((sandbox_id, paths, began_at, time.time()))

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
            await self.delete(child)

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
            await self.delete(created["sandbox_id"])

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
        path, deadline = f"/sandboxes/{sandbox_id}/{path}", time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            answer = await self._call(method, path, **options)
            if answer.is_success or answer.json()["code"] == "file_not_found":
                return answer
            info = (await self._call("GET", f"/sandboxes/{sandbox_id}")).json()
            if info["state"] == "paused":
                await self._operate("POST", f"/sandboxes/{sandbox_id}/wake")
            elif info["state"] == "failed":
                is_destroyed = any(f"{each}," in info["message"] for each in self._fleet.destroyed)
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
        return self._fleet.rebooted.get(sandbox_id, 0) > booted_at

    async def _boot(self, sandbox_id):
        wake = await self._operate("POST", f"/sandboxes/{sandbox_id}/wake", {"memory": False})
        if wake and wake["state"] == "succeeded":
            self._observed.boots.append((sandbox_id, time.time()))
            await self._call_sandbox(
                sandbox_id, "POST", "commands", json={"shell": location_probe.SCRIPT}
            )

    async def _operate(self, method, path, body=None):
        """Returns the operation once it has ended, or None if the request is refused."""
        return await self._finish(await self._begin(method, path, body, wait=5))

    async def _begin(self, method, path, body=None, **params):
        answer = await self._call(method, path, json=body, params=params)
        if answer.is_error:
            return None
        self._observed.operations.add(answer.json()["id"])
        return answer.json()

    async def _finish(self, operation):
        if operation is None:
            return None
        deadline = time.monotonic() + 2 * _TIMEOUT_S
        while operation["finished_at"] is None and time.monotonic() < deadline:
            path = f"/operations/{operation['id']}"
            operation = (await self._call("GET", path, params={"wait": 5})).json()
        if operation["finished_at"] is None:
            self._observed.errors.append(f"{operation['id']} did not end in time")
        return operation

    async def _call(self, method, path, **options):
        headers, deadline = {"Idempotency-Key": uuid.uuid4().hex}, time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            url = f"{self._random.choice(self._fleet.urls)}/v1{path}"
            with suppress(httpx.TransportError):
                answer = await self._http.request(method, url, headers=headers, **options)
                if answer.status_code == 500:
                    self._observed.errors.append(f"{method} {path} got a 500")
                elif answer.status_code != 503:
                    return answer
            await asyncio.sleep(0.3)
        raise TimeoutError(f"no api answered {method} {path} within {_TIMEOUT_S} s")
