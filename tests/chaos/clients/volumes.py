"""A client whose volume outlives one writer after another."""

import asyncio
import time
import uuid
from contextlib import suppress
from types import MappingProxyType

from tests.chaos.clients.caller import TIMEOUT_S
from tests.chaos.clients.sandboxes import SandboxLost, SandboxUser

_PATH = "/data"
_FOLDER = f"{_PATH}/written"
_WRITERS = 4


class VolumeUser(SandboxUser):
    STEPS = MappingProxyType(
        {"write": 8, "commit": 4, "read": 2, "suspend": 2, "snapshot": 1, "peek": 2, "intrude": 2}
    )
    LENGTH = 12

    async def run(self, stop):
        while not stop.is_set():
            self._volume = f"chaos-{uuid.uuid4().hex[:8]}"
            await self._operate("POST", "/volumes", {"name": self._volume, "size_mib": 64})
            for _ in range(_WRITERS):
                if not stop.is_set():
                    await self._live(stop, volumes=[{"name": self._volume, "path": _PATH}])
            await self._peek(None)
            await self._operate("DELETE", f"/volumes/{self._volume}")

    async def _write(self, sandbox_id):
        self._observed.volume_writes.append(await self._upload(sandbox_id, _FOLDER))

    async def _read(self, sandbox_id, since=None):
        since = since or time.time()
        paths = await self._download(sandbox_id, _FOLDER)
        self._observed.volume_reads.append((self._volume, paths, since))

    async def _commit(self, sandbox_id):
        await self._committing(sandbox_id, "POST", f"/volumes/{self._volume}/commit")

    async def _suspend(self, sandbox_id):
        await self._committing(sandbox_id, "POST", f"/sandboxes/{sandbox_id}/suspend")
        await self._read(sandbox_id)

    async def _snapshot(self, sandbox_id):
        await self._committing(sandbox_id, "POST", f"/sandboxes/{sandbox_id}/snapshots")

    async def _delete(self, sandbox_id):
        """A delete fails if it cannot store the volume."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            if await self._committing(sandbox_id, "DELETE", f"/sandboxes/{sandbox_id}"):
                break
            await asyncio.sleep(1)
        await super()._delete(sandbox_id)

    async def _committing(self, sandbox_id, method, path):
        began_at, operation = time.time(), await self._operate(method, path)
        if has_succeeded := bool(operation and operation["state"] == "succeeded"):
            self._observed.commits.append((self._volume, sandbox_id, began_at, time.time()))
        return has_succeeded

    async def _peek(self, _sandbox_id):
        asked_at, created = time.time(), await self._create_beside(read_only=True)
        if created:
            with suppress(SandboxLost):
                if created["state"] == "succeeded":
                    await self._read(created["sandbox_id"], asked_at)
            await self._delete(created["sandbox_id"])

    async def _intrude(self, _sandbox_id):
        """A second writer. It is let in only if the first has just been lost."""
        if created := await self._create_beside(read_only=False):
            await self._delete(created["sandbox_id"])

    async def _create_beside(self, read_only):
        volumes = [{"name": self._volume, "path": _PATH, "read_only": read_only}]
        return await self._operate(
            "POST", "/sandboxes", {"volumes": volumes, "queue_timeout_s": 20}
        )
