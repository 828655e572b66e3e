"""A tenant's volumes: disks that outlive the sandboxes that mount them."""

import builtins

from sandlot.aio.volumes import AsyncVolumes
from sandlot.sync.files import Files
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import Operation, VolumeInfo


class Volumes:
    """A volume is given by its name, its id or its `VolumeInfo`."""

    def __init__(self, aio: AsyncVolumes) -> None:
        self._aio = aio

    def create(
        self, name: str, *, size_mib: int | None = None, source: VolumeInfo | str | None = None
    ) -> VolumeInfo:
        """It is empty, or begins with the newest version of `source`, at no cost."""
        return run_sync(self._aio.create(name, size_mib=size_mib, source=source))

    def get(self, volume: VolumeInfo | str) -> VolumeInfo:
        return run_sync(self._aio.get(volume))

    def list(self, *, limit: int | None = None) -> builtins.list[VolumeInfo]:
        """All, or the first `limit`, newest first."""
        return run_sync(self._aio.list(limit=limit))

    def files(self, volume: VolumeInfo | str) -> Files:
        """Its files, but for `watch`. A change returns once it is committed."""
        return Files(self._aio.files(volume))

    def commit(self, volume: VolumeInfo | str, *, wait: bool = True) -> Operation:
        """Stores what its writer has written. The result has the new `version`."""
        return run_sync(self._aio.commit(volume, wait=wait))

    def delete(self, volume: VolumeInfo | str) -> Operation:
        """Raises `ConflictError` while it has a writer. Its readers are not affected."""
        return run_sync(self._aio.delete(volume))
