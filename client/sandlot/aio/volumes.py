"""A tenant's volumes: disks that outlive the sandboxes that mount them."""

import builtins
from typing import TYPE_CHECKING

from sandlot._http import paging
from sandlot._http.call import Call, path_of, post
from sandlot.aio.files import AsyncFiles
from sandlot_shared.protocol.wire import Operation, Page, VolumeInfo

if TYPE_CHECKING:
    from sandlot.aio.client import AsyncClient

_VOLUMES = "/v1/volumes"


class AsyncVolumes:
    """A volume is given by its name, its id or its `VolumeInfo`."""

    def __init__(self, client: "AsyncClient") -> None:
        self._client = client
        self._session = client._session

    async def create(
        self, name: str, *, size_mib: int | None = None, source: VolumeInfo | str | None = None
    ) -> VolumeInfo:
        """It is empty, or begins with the newest version of `source`, at no cost."""
        fields = {"name": name, "size_mib": size_mib, "from": source and _reference_of(source)}
        operation = await self._client._operate(post(_VOLUMES, fields), wait=True)
        return await self.get(operation.target_id)

    async def get(self, volume: VolumeInfo | str) -> VolumeInfo:
        return await self._session.fetch(Call("GET", volume_path(volume)), VolumeInfo)

    async def list(self, *, limit: int | None = None) -> builtins.list[VolumeInfo]:
        """All, or the first `limit`, newest first."""
        return await paging.first(self._session, limit, Call("GET", _VOLUMES), Page[VolumeInfo])

    def files(self, volume: VolumeInfo | str) -> AsyncFiles:
        """Its files, but for `watch`. A change returns once it is committed."""
        return AsyncFiles(self._session, volume_path(volume))

    async def commit(self, volume: VolumeInfo | str, *, wait: bool = True) -> Operation:
        """Stores what its writer has written. The result has the new `version`."""
        return await self._client._operate(post(f"{volume_path(volume)}/commit"), wait)

    async def delete(self, volume: VolumeInfo | str) -> Operation:
        """Raises `ConflictError` while it has a writer. Its readers are not affected."""
        return await self._client._operate(Call("DELETE", volume_path(volume)), wait=True)


def volume_path(volume: VolumeInfo | str) -> str:
    return path_of(_VOLUMES, _reference_of(volume))


def _reference_of(volume: VolumeInfo | str) -> str:
    return volume if isinstance(volume, str) else volume.id
