"""Copies a layer from the layer cache to the object store, its public ancestors first."""

import asyncio
import os
from contextlib import closing
from dataclasses import dataclass

import structlog

from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_snapshotter import cached_layer
from sandlot_snapshotter.cached_layer import NotCached
from sandlot_snapshotter.concurrency import (
    CHUNKS_PER_JOB,
    Limits,
    ProgressMeter,
    SingleFlight,
    for_each,
    run_in_thread,
)
from sandlot_snapshotter.manifest import Chunk, Manifest, StoredFile, encode_chunk
from sandlot_snapshotter.packer import FilePacker
from sandlot_snapshotter.repository import DAMAGE_MARK, MANIFEST, Repository

log = structlog.get_logger()

_NOTHING = StoredFile(length=0)


@dataclass(frozen=True)
class Stored:
    stored_bytes: int
    whole_bytes: int
    public_layers: tuple[str, ...]


@dataclass(frozen=True)
class _PublicBase:
    """The intact public layers under a layer, nearest first, and the nearest one's file lengths."""

    layers: tuple[str, ...]
    lengths: dict[str, int]


@dataclass(frozen=True)
class _Ancestry:
    parent: str | None = None
    """A layer of the same family, whose chunks may be inherited."""
    public_base: _PublicBase | None = None


class Storer:
    def __init__(self, public: Repository, layer_cache: LayerCache, limits: Limits) -> None:
        self._public = public
        self._layer_cache = layer_cache
        self._limits = limits
        self._storing: SingleFlight[Stored] = SingleFlight()
        self._publishing: SingleFlight[_PublicBase | None] = SingleFlight()

    async def store(self, repository: Repository, layer_id: str, meter: ProgressMeter) -> Stored:
        return await self._storing.join(
            repository.folder(layer_id), meter, lambda own: self._store(repository, layer_id, own)
        )

    async def _store(self, repository: Repository, layer_id: str, meter: ProgressMeter) -> Stored:
        async with self._limits.job_slot(0):
            stored = await already_stored(repository, layer_id)
        if stored is None:
            ancestry = await self._ancestry(repository, layer_id, meter)
            stored = await self._write(repository, layer_id, ancestry, meter)
            crash_point("snapshotter.store.after_manifest")
        await run_in_thread(cached_layer.mark_stored, self._layer_cache, layer_id)
        return stored

    async def _ancestry(
        self, repository: Repository, layer_id: str, meter: ProgressMeter
    ) -> _Ancestry:
        description = await run_in_thread(cached_layer.describe, self._layer_cache, layer_id)
        if description.parent is None:
            return _Ancestry()
        if description.parent_is_public:
            return _Ancestry(None, await self._publish(description.parent, meter))
        base = await self._base_of(repository, description.parent)
        return _Ancestry(description.parent, await self._publish(base, meter) if base else None)

    async def _base_of(self, repository: Repository, layer_id: str) -> str | None:
        async with self._limits.job_slot(0):
            manifest = await repository.intact_manifest(layer_id)
            return manifest.base if manifest else None

    async def _publish(self, digest: str, meter: ProgressMeter) -> _PublicBase | None:
        """None if neither the store nor the layer cache has the whole layer."""
        return await self._publishing.join(
            digest, meter, lambda own: self._publish_or_repair(digest, own)
        )

    async def _publish_or_repair(self, digest: str, meter: ProgressMeter) -> _PublicBase | None:
        async with self._limits.job_slot(0):
            manifest = await self._public.intact_manifest(digest)
            lost = await self._public.lost_chunks(manifest) if manifest else set()
        try:
            # A repair keeps the layer's base, since the layers on top would not list a new one.
            parent = manifest.base if manifest else await self._public_parent(digest)
            under = await self._publish(parent, meter) if parent else None
            if manifest and not lost and (under or not parent):
                lengths = {name: file.length for name, file in manifest.files.items()}
            else:
                await self._public_parent(digest)
                lengths = await run_in_thread(self._lengths, digest)
                await self._write(self._public, digest, _Ancestry(None, under), meter)
                for chunk in lost:
                    await self._public.objects.delete(self._public.key(chunk) + DAMAGE_MARK)
                log.info("published a layer", digest=digest)
        except NotCached:
            log.warning("a public layer is whole neither in the store nor here", digest=digest)
            return None
        await run_in_thread(cached_layer.mark_stored, self._layer_cache, digest)
        return _PublicBase((digest, *(under.layers if under else ())), lengths)

    async def _public_parent(self, digest: str) -> str | None:
        """Raises `NotCached` unless the whole layer is there, and is fit for every tenant."""
        description = await run_in_thread(cached_layer.describe, self._layer_cache, digest)
        has_memory = description.platform is not None
        if not (description.public and self._layer_cache.has(digest, memory=has_memory)):
            raise NotCached(digest)
        return description.parent if description.parent_is_public else None

    async def _write(
        self, repository: Repository, layer_id: str, ancestry: _Ancestry, meter: ProgressMeter
    ) -> Stored:
        async with self._limits.job_slot(0):
            size_bytes = await run_in_thread(
                cached_layer.bytes_to_store, self._layer_cache, layer_id
            )
        async with self._limits.job_slot(size_bytes):
            with closing(cached_layer.OpenLayer()) as layer:
                await run_in_thread(layer.open, self._layer_cache, layer_id)
                public_base = ancestry.public_base
                if (
                    repository.is_public
                    and public_base
                    and public_base.layers[0] != layer.description.parent
                ):
                    public_base = None
                inherited, lost = await _inheritance(repository, ancestry.parent, public_base)
                packers = {}
                for name, fd in layer.descriptors.items():
                    changed = layer.changed.get(name) if name in inherited else None
                    parent = inherited.pop(name, _NOTHING)
                    packers[name] = await run_in_thread(FilePacker, fd, changed, parent, lost)
                meter.total_bytes = sum(packer.expected_bytes for packer in packers.values())
                last_chunk = await self._upload(repository, layer_id, list(packers.values()), meter)
                files = {name: await run_in_thread(each.finish) for name, each in packers.items()}
            manifest = Manifest(
                id=layer_id,
                size=layer.description.size,
                platform=layer.description.platform,
                public_layers=public_base.layers if public_base else (),
                files=files,
            )
            if last_chunk:
                await repository.objects.make_durable(repository.key(last_chunk))
            crash_point("snapshotter.store.before_manifest")
            return summary(manifest, await repository.put_manifest(manifest))

    async def _upload(
        self, repository: Repository, layer_id: str, packers: list[FilePacker], meter: ProgressMeter
    ) -> Chunk | None:
        """Uploads the chunks. Returns any one of them, for the caller to sync their folder."""
        steps = ((packer, step) for packer in packers for step in packer.steps())
        reading = asyncio.Lock()
        secret, written = repository.secret(layer_id), None

        async def upload_next() -> bool:
            nonlocal written
            async with reading:
                packer, step = await run_in_thread(next, steps, (None, None))
            if packer and step:
                number, content = step
                written, data = await run_in_thread(
                    encode_chunk, repository.prefix, layer_id, content, secret
                )
                packer.note_stored(number, written)
                content.clear()
                await repository.objects.put(repository.key(written), data)
                crash_point("snapshotter.store.chunk")
            meter.done_bytes = min(meter.total_bytes, sum(each.scanned_bytes for each in packers))
            return packer is not None

        async def drain(_: int) -> None:
            more = True
            while more:
                async with self._limits.chunks:
                    more = await upload_next()

        await for_each(range(CHUNKS_PER_JOB), drain)
        meter.done_bytes = meter.total_bytes
        return written

    def _lengths(self, digest: str) -> dict[str, int]:
        with closing(cached_layer.OpenLayer()) as layer:
            layer.open(self._layer_cache, digest)
            return {name: os.fstat(fd).st_size for name, fd in layer.descriptors.items()}


async def already_stored(repository: Repository, layer_id: str) -> Stored | None:
    manifest = await repository.intact_manifest(layer_id)
    if manifest is None or await repository.lost_chunks(manifest):
        return None
    # The process that wrote the manifest may have died before making it durable.
    await repository.objects.make_durable(repository.manifest_key(layer_id))
    sizes = await repository.objects.sizes(repository.folder(layer_id))
    return summary(manifest, sizes[MANIFEST])


async def _inheritance(
    repository: Repository, parent_id: str | None, public_base: _PublicBase | None
) -> tuple[dict[str, StoredFile], set[Chunk]]:
    """The parent's files that the new layer can build on, and the chunks that it cannot keep."""
    if parent_id is None:
        lengths = public_base.lengths if public_base else {}
        files = {name: StoredFile(length=n, base_length=n) for name, n in lengths.items()}
        return files, set()
    parent = await repository.intact_manifest(parent_id)
    if parent is None:
        log.warning("storing whole files, as the parent has no readable manifest", parent=parent_id)
        return {}, set()
    has_base = public_base is not None and public_base.layers[0] == parent.base
    files = {name: file for name, file in parent.files.items() if has_base or not file.base_length}
    # A clear chunk is stored again, so a new layer is encrypted whole and can outlive that chunk.
    clear = {chunk for chunk in parent.chunks() if not chunk.key}
    return files, clear | await repository.lost_chunks(parent)


def summary(manifest: Manifest, manifest_bytes: int) -> Stored:
    own = sum(chunk.stored_size for chunk in manifest.chunks() if chunk.owner == manifest.id)
    whole = sum(chunk.stored_size for chunk in manifest.chunks())
    return Stored(own + manifest_bytes, whole + manifest_bytes, manifest.public_layers)
