"""Puts a VM's memory, device state and disk on the shelf, as a layer."""

import asyncio
import errno
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog
from msgspec.structs import replace

from sandlot_shared import layers
from sandlot_shared.crash_points import crash_point
from sandlot_shared.errors import Cause, Failed, Refusal
from sandlot_shared.files import publish_folder, reflink, sync_path
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.host.blocking import in_thread, uninterrupted
from sandlot_worker.host.extents import changed_ranges
from sandlot_worker.host.pages import own_memory_bytes
from sandlot_worker.machines.lineage import link_layer
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.shelf import ShelfKeeper
from sandlot_worker.machines.space import Space
from sandlot_worker.vmm.interface import VmmError

_SAVE_TIMEOUT_S = 600
_CLOCK_TIMEOUT_S = 5

log = structlog.get_logger()


class Capture:
    """One attempt."""

    def __init__(
        self,
        machine: Machine,
        layer_id: str,
        keeper: ShelfKeeper,
        space: Space,
    ) -> None:
        self._machine = machine
        self._lineage = machine.parts.lineage
        self._layer_id = layer_id
        self._keeper = keeper
        self._space = space
        self._folder = keeper.shelf.folder(layer_id)
        self._frozen_s = 0.0
        self._clock_setting: asyncio.Task[None] | None = None

    async def run(self, then_resume: bool) -> float:
        """Returns the milliseconds for which the VM stood still."""
        try:
            async with self._machine.lineage_lock:
                with self._keeper.pinned(self._layer_id, *self._lineage.public_parents):
                    if self._folder.exists():
                        await self._leave_as_asked(then_resume)
                        # An earlier worker may have died just after the rename.
                        await in_thread(sync_path, self._folder.parent)
                    else:
                        await self._make_layer(then_resume)
        except (OSError, VmmError) as error:
            raise self._failure(error) from error
        finally:
            if self._clock_setting is not None:
                await self._clock_setting
        return self._frozen_s * 1000

    async def _leave_as_asked(self, then_resume: bool) -> None:
        async with self._machine.control:
            await (self._resume() if then_resume else self._machine.set_paused(True))

    async def _make_layer(self, then_resume: bool) -> None:
        machine, draft = self._machine, self._keeper.new_draft()
        owes_resume = then_resume
        try:
            if machine.ended.done():
                raise VmmError("the VM has ended")
            most_bytes = min(own_memory_bytes(machine.pid), machine.size.memory_mib * 1024**2)
            with self._space.promised(most_bytes):
                await in_thread(self._begin, draft)
                async with machine.control:
                    frozen_at = time.monotonic()
                    await machine.set_paused(True)
                    changed_memory = await self._save(draft)
                    if then_resume:
                        await self._resume()
                        owes_resume = False
                    self._frozen_s = time.monotonic() - frozen_at
                await in_thread(self._describe, draft, changed_memory)
                for layer_id in reversed(self._lineage.public_parents):
                    await self._shelve_public(layer_id)
                crash_point("worker.capture.written")
                await self._publish(draft)
        except BaseException:
            await uninterrupted(self._undo(draft, owes_resume))
            raise
        await self._keeper.remove_draft(draft)
        self._keeper.note_made_here([self._layer_id])

    def _begin(self, draft: Path) -> None:
        """What can be done while the guest still runs."""
        self._lineage.note_capture(self._layer_id)
        draft.mkdir()
        if basis := self._lineage.basis_memory:
            reflink(basis, draft / layers.MEMORY_FILE)

    async def _save(self, draft: Path) -> list[layers.Range]:
        crash_point("worker.capture.frozen")
        async with asyncio.timeout(_SAVE_TIMEOUT_S):
            changed = await self._machine.vm.save(draft, self._lineage.basis_memory)
        await in_thread(reflink, self._machine.parts.files.disk, draft / layers.DISK_FILE)
        return changed

    def _describe(self, draft: Path, changed_memory: list[layers.Range]) -> None:
        ancestry, changed = self._lineage.ancestry, {}
        if parent_disk := self._lineage.parent_disk:
            changed[layers.DISK_FILE] = changed_ranges(draft / layers.DISK_FILE, parent_disk)
            if ancestry.memory_basis == ancestry.parent:
                changed[layers.MEMORY_FILE] = changed_memory
        description = layers.Description(
            id=self._layer_id,
            parent=ancestry.parent,
            parent_is_public=ancestry.parent in ancestry.public,
            changed=changed,
            size=self._machine.size,
            platform=replace(self._machine.platform, kernel=ancestry.kernel),
        )
        (draft / layers.DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))

    async def _shelve_public(self, layer_id: str) -> None:
        shelf, held = self._keeper.shelf, self._lineage.folder / layer_id
        folder, is_base = shelf.folder(layer_id), (held / layers.MEMORY_FILE).exists()
        if shelf.has(layer_id, memory=is_base):
            return
        draft, lesser = self._keeper.new_draft(), self._keeper.new_draft()
        try:
            await in_thread(link_layer, held, draft)
            # A base may have been fetched without its memory.
            if folder.exists() and not shelf.has(layer_id, memory=is_base):
                folder.rename(lesser)
            try:
                await in_thread(publish_folder, draft, folder)
            except OSError as error:
                # Another capture, or a fetch, was first.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            self._keeper.note_made_here([layer_id])
        finally:
            await self._keeper.remove_draft(draft)
            await self._keeper.remove_draft(lesser)

    async def _publish(self, draft: Path) -> None:
        try:
            await in_thread(publish_folder, draft, self._folder)
        except BaseException:
            # The rename may have happened, and a failed capture leaves nothing.
            if not draft.exists():
                self._folder.rename(draft)
            raise

    async def _undo(self, draft: Path, resume: bool) -> None:
        if resume:
            with suppress(Failed):
                await self._leave_as_asked(then_resume=True)
        await self._keeper.remove_draft(draft)

    async def _resume(self) -> None:
        if self._machine.paused:
            await self._machine.set_paused(False)
            self._clock_setting = asyncio.create_task(self._set_clock())

    async def _set_clock(self) -> None:
        try:
            async with asyncio.timeout(_CLOCK_TIMEOUT_S):
                await self._machine.agent.prepare(None)
        except (AgentDisconnected, Refusal, TimeoutError) as error:
            sandbox_id = self._machine.sandbox_id
            log.warning(
                "the clock was not set after a capture", sandbox=sandbox_id, why=repr(error)
            )

    def _failure(self, error: OSError | VmmError) -> Failed:
        if self._machine.ended.done():
            why = self._machine.ended.result()
            return Failed(why.cause, why.message)
        if isinstance(error, TimeoutError):
            return Failed(Cause.TIMED_OUT, f"the VM was not saved within {_SAVE_TIMEOUT_S} s")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failed(Cause.HOST_DISK_FULL, "the worker's disk is full")
        return Failed(Cause.WORKER_ERROR, f"the VM could not be saved: {error}")
