"""Copies a layer from the object store to the shelf, after the public layers that it rests on."""

import errno

import tenacity

from sandlot_shared.crash_points import crash_point
from sandlot_shared.errors import Cause, Failed
from sandlot_shared.layers import DISK_FILE, Shelf
from sandlot_shared.retries import log_retry
from sandlot_snapshotter import drafts
from sandlot_snapshotter.archive import Archive, checked, recorded_database
from sandlot_snapshotter.concurrency import Limits, Meter, SharedWork, blocking, for_each
from sandlot_snapshotter.extents import Extents
from sandlot_snapshotter.manifest import Chunk, Manifest


class Fetcher:
    def __init__(self, public: Archive, shelf: Shelf, limits: Limits) -> None:
        self._public = public
        self._shelf = shelf
        self._limits = limits
        self._fetching: SharedWork[None] = SharedWork()

    async def fetch(self, archive: Archive, layer_id: str, memory: bool, meter: Meter) -> None:
        key = archive.folder(layer_id), memory
        if self._shelf.has(layer_id, memory=memory):
            return
        try:
            await self._fetching.join(
                key, meter, lambda own: self._fetch(archive, layer_id, memory, own)
            )
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Failed(Cause.HOST_DISK_FULL, "the worker's disk is full") from None
            raise

    # The worker has yet to make the shelf, or has evicted the base since it was fetched.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(FileNotFoundError),
        stop=tenacity.stop_after_attempt(12),
        wait=tenacity.wait_exponential(0.02, max=2),
        before_sleep=log_retry("the shelf changed during a fetch"),
        reraise=True,
    )
    async def _fetch(self, archive: Archive, layer_id: str, memory: bool, meter: Meter) -> None:
        await blocking(drafts.clear_leftovers, self._shelf)
        # Outside any queue, so that all jobs learn of an outage together and not in turn.
        await recorded_database(archive.objects)
        async with self._limits.lane(0):
            manifest = await archive.whole_manifest(layer_id)
            names = [name for name in manifest.files if memory or name == DISK_FILE]
            if all((self._shelf.folder(layer_id) / name).exists() for name in names):
                return
            base = manifest.base
            on_base = [name for name in names if manifest.files[name].base_length]
            size_bytes = sum(chunk.size for name in names for chunk in manifest.files[name].chunks)
            del manifest  # Any number of jobs may wait below, so none holds one meanwhile.
        meter.done_bytes, meter.total_bytes = 0, size_bytes
        if on_base:
            await self.fetch(self._public, checked(base), on_base != [DISK_FILE], meter)
        async with self._limits.lane(size_bytes):
            await self._build(archive, await archive.whole_manifest(layer_id), names, meter)

    async def _build(
        self, archive: Archive, manifest: Manifest, names: list[str], meter: Meter
    ) -> None:
        draft = drafts.Draft(self._shelf, manifest, archive.is_public)

        async def bring(part: tuple[str, Chunk, Extents]) -> None:
            name, chunk, extents = part
            async with self._limits.chunks:
                await blocking(draft.fill, name, extents, await archive.content(chunk))
            meter.done_bytes += chunk.size
            crash_point("snapshotter.fetch.chunk")

        try:
            parts = [
                (name, manifest.files[name].chunks[number], extents)
                for name in names
                for number, extents in (await blocking(draft.begin, name)).items()
            ]
            await for_each(parts, bring)
            await blocking(draft.publish, names)
        finally:
            await blocking(draft.discard)
