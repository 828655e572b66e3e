"""Copies a layer from the object store to the layer cache, its public ancestors first."""

import errno

import tenacity

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol.layers import DISK_FILE, LayerCache
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.retries import log_retry
from sandlot_snapshotter import drafts
from sandlot_snapshotter.concurrency import (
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
        self, repository: Repository, layer_id: str, memory: bool, meter: ProgressMeter
    ) -> None:
        key = repository.folder(layer_id), memory
        if self._layer_cache.has(layer_id, memory=memory):
            return
        try:
            await self._fetching.join(
                key, meter, lambda own: self._fetch(repository, layer_id, memory, own)
            )
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Failed(Cause.HOST_DISK_FULL, "the worker's disk is full") from None
            raise

    # The worker has yet to make the layer cache, or has evicted the base since it was fetched.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(FileNotFoundError),
        stop=tenacity.stop_after_attempt(12),
        wait=tenacity.wait_exponential(0.02, max=2),
        before_sleep=log_retry("the layer cache changed during a fetch"),
        reraise=True,
    )
    async def _fetch(
        self, repository: Repository, layer_id: str, memory: bool, meter: ProgressMeter
    ) -> None:
        await run_in_thread(drafts.clear_leftovers, self._layer_cache)
        # Probe the store before queueing, so that all jobs notice an outage at once and not in
        # turn.
        await recorded_database(repository.objects)
        async with self._limits.job_slot(0):
            manifest = await repository.require_manifest(layer_id)
            names = [name for name in manifest.files if memory or name == DISK_FILE]
            if all((self._layer_cache.folder(layer_id) / name).exists() for name in names):
                return
            base = manifest.base
            on_base = [name for name in names if manifest.files[name].base_length]
            size_bytes = sum(chunk.size for name in names for chunk in manifest.files[name].chunks)
            del manifest  # Any number of jobs may wait below, so free the manifest's memory first.
        meter.done_bytes, meter.total_bytes = 0, size_bytes
        if on_base:
            await self.fetch(self._public, checked_id(base), on_base != [DISK_FILE], meter)
        async with self._limits.job_slot(size_bytes):
            await repository.read(
                layer_id, lambda found: self._build(repository, found, names, meter)
            )

    async def _build(
        self, repository: Repository, manifest: Manifest, names: list[str], meter: ProgressMeter
    ) -> None:
        draft = drafts.Draft(self._layer_cache, manifest, repository.is_public)
        meter.done_bytes = 0

        async def transfer_chunk(part: tuple[str, Chunk, Extents]) -> None:
            name, chunk, extents = part
            async with self._limits.chunks:
                await run_in_thread(draft.fill, name, extents, await repository.content(chunk))
            meter.done_bytes += chunk.size
            crash_point("snapshotter.fetch.chunk")

        try:
            parts = [
                (name, manifest.files[name].chunks[number], extents)
                for name in names
                for number, extents in (await run_in_thread(draft.begin, name)).items()
            ]
            await for_each(parts, transfer_chunk)
            await run_in_thread(draft.publish, names)
        finally:
            await run_in_thread(draft.discard)
