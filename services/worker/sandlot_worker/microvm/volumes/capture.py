"""Saves a machine's volumes as layers that have only a disk, alone or beside its own capture."""

import errno
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import layers
from sandlot_shared.protocol.messages import VolumeOrder
from sandlot_shared.runtime.files import publish_folder, reflink
from sandlot_worker.microvm.host.blocking import in_thread, uninterrupted
from sandlot_worker.microvm.host.extents import changed_ranges
from sandlot_worker.microvm.layers.cache import LayerCacheManager
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.volumes import drive_changes
from sandlot_worker.microvm.volumes.drive import Drive


class VolumeCapture:
    """One attempt to capture the volumes that have a `capture` id.

    The steps are `save`, `publish` and, whatever came of those, `clear`. The caller holds the
    machine's `lineage_lock`.
    """

    def __init__(
        self, machine: Machine, volumes: Sequence[VolumeOrder], cache_manager: LayerCacheManager
    ) -> None:
        self._machine = machine
        self._volumes = list(zip(volumes, machine.resources.drives, strict=False))
        self._cache_manager = cache_manager
        self._folder = cache_manager.layer_cache.folder
        self._layer_ids = [each.capture for each in volumes if each.capture]
        self._drafts: dict[str, Path] = {}

    @property
    def made(self) -> tuple[str, ...]:
        """The layers that exist. A volume that equals its stored version gets none."""
        return tuple(each for each in self._layer_ids if self._folder(each).exists())

    async def commit(self) -> None:
        """Takes all steps, for volumes alone. Raises `Failed`.

        A reflink is of one moment even while the guest writes, so the VM need not be paused.
        """
        machine = self._machine
        try:
            async with machine.lineage_lock:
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

    async def save(self) -> None:
        for volume, drive in self._volumes:
            if (layer_id := volume.capture) and not self._folder(layer_id).exists():
                draft = self._drafts[layer_id] = self._cache_manager.new_draft()
                await in_thread(_save, drive, layer_id, draft)

    async def save_the_rest(self, draft: Path) -> None:
        """Adds to the draft of a paused VM's memory what its other drives differ by."""
        rest = {n: drive for n, (volume, drive) in enumerate(self._volumes) if not volume.capture}
        if rest:
            await in_thread(drive_changes.save, rest, draft / layers.DRIVE_CHANGES_FILE)

    async def publish(self) -> None:
        for volume, drive in self._volumes:
            if volume.capture in self._drafts:
                draft, folder = self._drafts[volume.capture], self._folder(volume.capture)
                await in_thread(_publish_if_changed, drive, volume.layer_id, draft, folder)
        if self._drafts:
            self._cache_manager.end_grace(self._layer_ids)

    async def clear(self) -> None:
        while self._drafts:
            await self._cache_manager.remove_draft(self._drafts.popitem()[1])

    async def discard(self) -> None:
        """Removes the layers of an attempt whose memory was not saved, and so is not theirs."""
        for layer_id in self.made:
            draft = self._cache_manager.new_draft()
            with suppress(FileNotFoundError):
                self._folder(layer_id).rename(draft)
            await self._cache_manager.remove_draft(draft)


def _save(drive: Drive, layer_id: str, draft: Path) -> None:
    if not drive.size_bytes:
        raise Failed(Cause.VM_LOST, "the worker no longer has the sandbox's copy of a volume")
    drive.lineage.record_capture(layer_id)
    draft.mkdir()
    reflink(drive.file, draft / layers.DISK_FILE)


def _publish_if_changed(drive: Drive, stored_id: str | None, draft: Path, folder: Path) -> None:
    parent, disk, changed = drive.lineage.ancestry.parent, draft / layers.DISK_FILE, {}
    if parent_disk := drive.lineage.parent_disk:
        changed[layers.DISK_FILE] = changed_ranges(disk, parent_disk)
        has_grown = disk.stat().st_size != parent_disk.stat().st_size
        if parent == stored_id and not (changed[layers.DISK_FILE] or has_grown):
            return
    description = layers.Description(id=folder.name, parent=parent, changed=changed)
    (draft / layers.DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
    publish_folder(draft, folder)
