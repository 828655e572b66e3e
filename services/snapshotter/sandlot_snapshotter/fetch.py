"""Copies a layer from the object store to the layer cache, its public ancestors first."""

import errno
from functools import partial

import tenacity

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol.layers import DISK_FILE, LayerCache
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.retries import log_retry
from sandlot_snapshotter import drafts
from sandlot_snapshotter.concurrency import (
    DOWNLOADS_AT_ONCE,
    Limits,
    ProgressMeter,
    SingleFlight,
    for_each,
    run_in_thread,
)
from sandlot_snapshotter.extents import Extents
from sandlot_snapshotter.manifest import Chunk, Manifest
from sandlot_snapshotter.repository import Repository, checked_id, recorded_database


class Fetcher:
    def __init__(self, public: Repository, layer_cache: LayerCache, limits: Limits) -> None:
        self._public = public
        self._layer_cache = layer_cache
        self._limits = limits
        self._fetching: SingleFlight[None] = SingleFlight()

    async def fetch(
        self,
        repository: Repository,
        layer_id: str,
        memory: bool,
        meter: ProgressMeter,
        earlier_id: str | None = None,
    ) -> None:
        """If the layer cache has the layer `earlier_id`, only what differs from that is fetched."""
        key = repository.folder(layer_id), memory
        if self._layer_cache.has(layer_id, memory=memory):
            return
        try:
            await self._fetching.join(
                key, meter, lambda own: self._fetch(repository, layer_id, memory, earlier_id, own)
            )
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Failed(Cause.HOST_DISK_FULL, "the worker's disk is full") from None
            raise

    # The worker has yet to make the layer cache, or has evicted a layer that this one builds on.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(FileNotFoundError),
        stop=tenacity.stop_after_attempt(12),
        wait=tenacity.wait_exponential(0.02, max=2),
        before_sleep=log_retry("the layer cache changed during a fetch"),
        reraise=True,
    )
    async def _fetch(
        self,
        repository: Repository,
        layer_id: str,
        memory: bool,
        earlier_id: str | None,
        meter: ProgressMeter,
    ) -> None:
        await run_in_thread(drafts.clear_leftovers, self._layer_cache)
        if (small_slot := self._limits.job_slot(0)).locked():
            # Probe the store before queueing, so that all jobs notice an outage at once and not in
            # turn.
            await recorded_database(repository.objects)
        async with small_slot:
            manifest = await repository.require_manifest(layer_id)
            names = [name for name in manifest.files if memory or name == DISK_FILE]
            if all((self._layer_cache.folder(layer_id) / name).exists() for name in names):
                return
            earlier = await self._cached(repository, earlier_id)
            base = manifest.base
            on_base = [name for name in names if manifest.files[name].base_length]
            needs_memory = on_base != [DISK_FILE]
            lacks_base = on_base and not self._layer_cache.has(
                checked_id(base), memory=needs_memory
            )
            meter.done_bytes, meter.total_bytes = 0, _new_bytes(manifest, names, earlier)
            slot = self._limits.job_slot(meter.total_bytes)
            if slot is small_slot and not lacks_base:
                build = partial(self._build, repository, names, earlier, meter)
                await repository.read(layer_id, build, manifest)
                return
            del manifest, earlier  # Any number of jobs may wait below, so free their memory first.
        if lacks_base:
            await self.fetch(self._public, checked_id(base), needs_memory, meter)
        async with slot:
            earlier = await self._cached(repository, earlier_id)
            await repository.read(layer_id, partial(self._build, repository, names, earlier, meter))

    async def _cached(self, repository: Repository, layer_id: str | None) -> Manifest | None:
        if layer_id and self._layer_cache.has(checked_id(layer_id), memory=False):
            return await repository.intact_manifest(layer_id)
        return None

    async def _build(
        self,
        repository: Repository,
        names: list[str],
        earlier: Manifest | None,
        meter: ProgressMeter,
        manifest: Manifest,
    ) -> None:
        draft = drafts.Draft(self._layer_cache, manifest, repository.is_public, earlier)

        async def transfer_chunk(part: tuple[str, Chunk, Extents]) -> None:
            name, chunk, extents = part
            async with self._limits.downloads:
                await repository.unpack(chunk, partial(draft.fill, name, extents))
            meter.done_bytes += chunk.size
            crash_point("snapshotter.fetch.chunk")

        try:
            parts = [
                (name, manifest.files[name].chunks[number], extents)
                for name in names
                for number, extents in (await run_in_thread(draft.begin, name)).items()
            ]
            meter.done_bytes, meter.total_bytes = 0, sum(chunk.size for _, chunk, _ in parts)
            await for_each(parts, transfer_chunk, DOWNLOADS_AT_ONCE)
            await run_in_thread(draft.publish, names)
        finally:
            await run_in_thread(draft.discard)


def _new_bytes(manifest: Manifest, names: list[str], earlier: Manifest | None) -> int:
    known = earlier.chunks() if earlier else set()
    chunks = (chunk for name in names for chunk in manifest.files[name].chunks)
    return sum(chunk.size for chunk in chunks if chunk not in known)
