"""Copies a layer from the shelf to the object store, after the public layers that it rests on."""

import asyncio
import os
from contextlib import closing
from dataclasses import dataclass

import structlog

from sandlot_shared.crash_points import crash_point
from sandlot_shared.layers import Shelf
from sandlot_snapshotter import shelved
from sandlot_snapshotter.archive import DAMAGE_MARK, MANIFEST, Archive
from sandlot_snapshotter.concurrency import (
    CHUNKS_PER_JOB,
    Limits,
    Meter,
    SharedWork,
    blocking,
    for_each,
)
from sandlot_snapshotter.manifest import Chunk, Manifest, StoredFile, encode_chunk
from sandlot_snapshotter.packing import FilePacker
from sandlot_snapshotter.shelved import NotOnShelf

log = structlog.get_logger()

_NOTHING = StoredFile(length=0)


@dataclass(frozen=True)
class Stored:
    stored_bytes: int
    whole_bytes: int
    public_layers: tuple[str, ...]


@dataclass(frozen=True)
class _Footing:
    """Public layers that are whole in the store, nearest first, and the first one's files."""

    layers: tuple[str, ...]
    lengths: dict[str, int]


@dataclass(frozen=True)
class _Ancestry:
    parent: str | None = None
    """A layer of the same family, whose chunks may be inherited."""
    footing: _Footing | None = None


class Storer:
    def __init__(self, public: Archive, shelf: Shelf, limits: Limits) -> None:
        self._public = public
        self._shelf = shelf
        self._limits = limits
        self._storing: SharedWork[Stored] = SharedWork()
        self._publishing: SharedWork[_Footing | None] = SharedWork()

    async def store(self, archive: Archive, layer_id: str, meter: Meter) -> Stored:
        return await self._storing.join(
            archive.folder(layer_id), meter, lambda own: self._store(archive, layer_id, own)
        )

    async def _store(self, archive: Archive, layer_id: str, meter: Meter) -> Stored:
        async with self._limits.lane(0):
            stored = await already_stored(archive, layer_id)
        if stored is None:
            ancestry = await self._ancestry(archive, layer_id, meter)
            stored = await self._write(archive, layer_id, ancestry, meter)
            crash_point("snapshotter.store.after_manifest")
        await blocking(shelved.mark_stored, self._shelf, layer_id)
        return stored

    async def _ancestry(self, archive: Archive, layer_id: str, meter: Meter) -> _Ancestry:
        description = await blocking(shelved.describe, self._shelf, layer_id)
        if description.parent is None:
            return _Ancestry()
        if description.parent_is_public:
            return _Ancestry(None, await self._publish(description.parent, meter))
        base = await self._base_of(archive, description.parent)
        return _Ancestry(description.parent, await self._publish(base, meter) if base else None)

    async def _base_of(self, archive: Archive, layer_id: str) -> str | None:
        async with self._limits.lane(0):
            manifest = await archive.sound_manifest(layer_id)
            return manifest.base if manifest else None

    async def _publish(self, digest: str, meter: Meter) -> _Footing | None:
        """None if neither the store nor the shelf has the whole layer."""
        return await self._publishing.join(digest, meter, lambda own: self._mend(digest, own))

    async def _mend(self, digest: str, meter: Meter) -> _Footing | None:
        async with self._limits.lane(0):
            manifest = await self._public.sound_manifest(digest)
            lost = await self._public.lost_chunks(manifest) if manifest else set()
        try:
            # A layer that is mended gains no base, which those that rest on it would not name.
            parent = manifest.base if manifest else await self._public_parent(digest)
            under = await self._publish(parent, meter) if parent else None
            if manifest and not lost and (under or not parent):
                lengths = {name: file.length for name, file in manifest.files.items()}
            else:
                await self._public_parent(digest)
                lengths = await blocking(self._lengths, digest)
                await self._write(self._public, digest, _Ancestry(None, under), meter)
                for chunk in lost:
                    await self._public.objects.delete(self._public.key(chunk) + DAMAGE_MARK)
                log.info("published a layer", digest=digest)
        except NotOnShelf:
            log.warning("a public layer is whole neither in the store nor here", digest=digest)
            return None
        await blocking(shelved.mark_stored, self._shelf, digest)
        return _Footing((digest, *(under.layers if under else ())), lengths)

    async def _public_parent(self, digest: str) -> str | None:
        """Raises `NotOnShelf` unless the whole layer is there, and is fit for every tenant."""
        description = await blocking(shelved.describe, self._shelf, digest)
        has_memory = description.platform is not None
        if not (description.public and self._shelf.has(digest, memory=has_memory)):
            raise NotOnShelf(digest)
        return description.parent if description.parent_is_public else None

    async def _write(
        self, archive: Archive, layer_id: str, ancestry: _Ancestry, meter: Meter
    ) -> Stored:
        async with self._limits.lane(0):
            size_bytes = await blocking(shelved.bytes_to_store, self._shelf, layer_id)
        async with self._limits.lane(size_bytes):
            with closing(shelved.OpenLayer()) as layer:
                await blocking(layer.open, self._shelf, layer_id)
                footing = ancestry.footing
                if archive.is_public and footing and footing.layers[0] != layer.description.parent:
                    footing = None
                inherited, lost = await _inheritance(archive, ancestry.parent, footing)
                packers = {}
                for name, fd in layer.descriptors.items():
                    changed = layer.changed.get(name) if name in inherited else None
                    parent = inherited.pop(name, _NOTHING)
                    packers[name] = await blocking(FilePacker, fd, changed, parent, lost)
                meter.total_bytes = sum(packer.expected_bytes for packer in packers.values())
                last_chunk = await self._upload(archive, layer_id, list(packers.values()), meter)
                files = {name: await blocking(each.finish) for name, each in packers.items()}
            manifest = Manifest(
                id=layer_id,
                size=layer.description.size,
                platform=layer.description.platform,
                public_layers=footing.layers if footing else (),
                files=files,
            )
            if last_chunk:
                await archive.objects.settle(archive.key(last_chunk))
            crash_point("snapshotter.store.before_manifest")
            return summary(manifest, await archive.put_manifest(manifest))

    async def _upload(
        self, archive: Archive, layer_id: str, packers: list[FilePacker], meter: Meter
    ) -> Chunk | None:
        """Returns one of the chunks that it wrote."""
        steps = ((packer, step) for packer in packers for step in packer.steps())
        reading = asyncio.Lock()
        written = None

        async def upload_next() -> bool:
            nonlocal written
            async with reading:
                packer, step = await blocking(next, steps, (None, None))
            if packer and step:
                number, content = step
                written, data = await blocking(encode_chunk, layer_id, content)
                packer.note_stored(number, written)
                content.clear()
                await archive.objects.put(archive.key(written), data)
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
        with closing(shelved.OpenLayer()) as layer:
            layer.open(self._shelf, digest)
            return {name: os.fstat(fd).st_size for name, fd in layer.descriptors.items()}


async def already_stored(archive: Archive, layer_id: str) -> Stored | None:
    manifest = await archive.sound_manifest(layer_id)
    if manifest is None or await archive.lost_chunks(manifest):
        return None
    # The process that wrote it may have died before this.
    await archive.objects.settle(archive.manifest_key(layer_id))
    sizes = await archive.objects.sizes(archive.folder(layer_id))
    return summary(manifest, sizes[MANIFEST])


async def _inheritance(
    archive: Archive, parent_id: str | None, footing: _Footing | None
) -> tuple[dict[str, StoredFile], set[Chunk]]:
    """The parent's files that can be built on, and those of their chunks that cannot."""
    if parent_id is None:
        lengths = footing.lengths if footing else {}
        files = {name: StoredFile(length=n, base_length=n) for name, n in lengths.items()}
        return files, set()
    parent = await archive.sound_manifest(parent_id)
    if parent is None:
        log.warning("storing whole files, as the parent has no manifest", parent=parent_id)
        return {}, set()
    has_base = footing is not None and footing.layers[0] == parent.base
    files = {name: file for name, file in parent.files.items() if has_base or not file.base_length}
    return files, await archive.lost_chunks(parent)


def summary(manifest: Manifest, manifest_bytes: int) -> Stored:
    own = sum(chunk.stored_size for chunk in manifest.chunks() if chunk.owner == manifest.id)
    whole = sum(chunk.stored_size for chunk in manifest.chunks())
    return Stored(own + manifest_bytes, whole + manifest_bytes, manifest.public_layers)
