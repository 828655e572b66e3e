"""Saves a machine's volumes as layers that have only a disk, alone or beside its own capture."""

import errno
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import layers
from sandlot_shared.protocol.messages import VolumeOrder
from sandlot_shared.runtime.files import publish_folder, reflink
from sandlot_worker.agent.unused import Unused
from sandlot_worker.microvm.host.blocking import in_thread, uninterrupted
from sandlot_worker.microvm.host.extents import changed_ranges
from sandlot_worker.microvm.layers.cache import LayerCacheManager
from sandlot_worker.microvm.layers.trimming import find_unused, trim
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.volumes import drive_changes
from sandlot_worker.microvm.volumes.drive import Drive


class _Draft(NamedTuple):
    drive: Drive
    stored_id: str | None
    folder: Path
    unused: Unused | None = None


class VolumeCapture:
    """One attempt to capture the volumes that have a `capture` id.

    The steps are `begin`, `save`, `publish` and, whatever came of those, `clear`. The caller holds
    the machine's `lineage_lock`.
    """

    def __init__(
        self, machine: Machine, volumes: Sequence[VolumeOrder], cache_manager: LayerCacheManager
    ) -> None:
        self._machine = machine
        self._volumes = list(zip(volumes, machine.resources.drives, strict=False))
        self._cache_manager = cache_manager
        self._folder = cache_manager.layer_cache.folder
        self._layer_ids = [each.capture for each in volumes if each.capture]
        self._drafts: dict[str, _Draft] = {}

    @property
    def made(self) -> tuple[str, ...]:
        """The layers that exist. A volume that equals its stored version gets none."""
        return tuple(each for each in self._layer_ids if self._folder(each).exists())

    async def commit(self, *, pauses: bool = False) -> None:
        """Takes all steps, for volumes alone. Raises `Failed`.

        A reflink is of one moment even while the guest writes, so the VM need not be paused. With
        `pauses` it is, and stays so, and then nothing is written that the layers lack.
        """
        machine = self._machine
        try:
            async with machine.lineage_lock:
                await self.begin()
                if pauses and machine.has_vm:
                    await machine.pause()
                await self.save()
                if why := machine.check_writes():
                    raise Failed(why.cause, why.message)
                await self.publish()
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = Cause.HOST_DISK_FULL if is_full else Cause.WORKER_ERROR
            raise Failed(cause, f"a volume could not be saved: {error.strerror}") from error
        finally:
            await uninterrupted(self.clear())

    async def begin(self) -> None:
        """Does what can be done before the guest is paused."""
        for number, (volume, drive) in enumerate(self._volumes):
            if (layer_id := volume.capture) and not self._folder(layer_id).exists():
                folder = self._cache_manager.new_draft()
                draft = self._drafts[layer_id] = _Draft(drive, volume.layer_id, folder)
                await in_thread(_begin, draft, layer_id)
                unused = await find_unused(self._machine, folder, number)
                self._drafts[layer_id] = draft._replace(unused=unused)

    async def save(self) -> None:
        for draft in self._drafts.values():
            await in_thread(reflink, draft.drive.file, draft.folder / layers.DISK_FILE)

    async def save_the_rest(self, draft: Path) -> None:
        """Adds to the draft of a paused VM's memory what its other drives differ by."""
        rest = {n: drive for n, (volume, drive) in enumerate(self._volumes) if not volume.capture}
        if rest:
            await in_thread(drive_changes.save, rest, draft / layers.DRIVE_CHANGES_FILE)

    async def publish(self) -> None:
        for layer_id, draft in self._drafts.items():
            await in_thread(_publish_if_changed, draft, self._folder(layer_id))
        if self._drafts:
            self._cache_manager.end_grace(self._layer_ids)

    async def clear(self) -> None:
        while self._drafts:
            await self._cache_manager.remove_draft(self._drafts.popitem()[1].folder)

    async def discard(self) -> None:
        """Removes the layers of an attempt whose memory was not saved, and so is not theirs."""
        for layer_id in self.made:
            draft = self._cache_manager.new_draft()
            with suppress(FileNotFoundError):
                self._folder(layer_id).rename(draft)
            await self._cache_manager.remove_draft(draft)


def _begin(draft: _Draft, layer_id: str) -> None:
    if not draft.drive.size_bytes:
        raise Failed(Cause.VM_LOST, "the worker no longer has the sandbox's copy of a volume")
    draft.drive.lineage.record_capture(layer_id)
    draft.folder.mkdir()


def _publish_if_changed(draft: _Draft, folder: Path) -> None:
    trim(draft.folder, draft.unused, [])
    lineage, disk, changed = draft.drive.lineage, draft.folder / layers.DISK_FILE, {}
    parent = lineage.ancestry.parent
    if parent_disk := lineage.parent_disk:
        changed[layers.DISK_FILE] = changed_ranges(disk, parent_disk)
        has_grown = disk.stat().st_size != parent_disk.stat().st_size
        if parent == draft.stored_id and not (changed[layers.DISK_FILE] or has_grown):
            return
    description = layers.Description(id=folder.name, parent=parent, changed=changed)
    (draft.folder / layers.DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
    publish_folder(draft.folder, folder)
