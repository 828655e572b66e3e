"""Copies a layer from another region's store into ours, as the first of a new family."""

from collections.abc import Mapping

from msgspec.structs import replace

from sandlot_shared.errors import Cause, Failed
from sandlot_shared.events import ForeignLayer
from sandlot_snapshotter.archive import Archive
from sandlot_snapshotter.concurrency import Limits, Meter, for_each
from sandlot_snapshotter.manifest import Chunk, Manifest
from sandlot_snapshotter.objects import Objects
from sandlot_snapshotter.storing import Stored, already_stored, summary


class Copier:
    def __init__(self, public: Archive, peers: Mapping[str, Objects], limits: Limits) -> None:
        self._public = public
        self._peers = peers
        self._limits = limits

    async def copy(
        self, foreign: ForeignLayer, tenant_id: str, target: Archive, layer_id: str, meter: Meter
    ) -> Stored:
        if (peer := self._peers.get(foreign.region)) is None:
            message = f"this region's SANDLOT_PEER_STORES does not name {foreign.region}'s store"
            raise Failed(Cause.STORE_UNREACHABLE, message)
        source = Archive.of_family(peer, tenant_id, foreign.layer.family)
        return await self._copy(source, foreign.layer.id, target, layer_id, meter)

    async def _copy(
        self, source: Archive, source_id: str, target: Archive, layer_id: str, meter: Meter
    ) -> Stored:
        if stored := await already_stored(target, layer_id):
            return stored
        manifest = await source.whole_manifest(source_id)
        beneath: tuple[str, ...] = ()
        if base := manifest.base:
            under = await self._copy(Archive(source.objects), base, self._public, base, meter)
            beneath = (base, *under.public_layers)
        chunks = manifest.chunks()
        meter.total_bytes += sum(chunk.size for chunk in chunks)

        async def bring(chunk: Chunk) -> None:
            async with self._limits.chunks:
                data, _ = await source.stored_and_content(chunk)
                await target.objects.put(target.key(replace(chunk, owner=layer_id)), bytes(data))
            meter.done_bytes += chunk.size

        async with self._limits.lane(meter.total_bytes):
            await for_each(chunks, bring)
        copy = _adopted(manifest, layer_id, beneath)
        if some := next(iter(copy.chunks()), None):
            await target.objects.settle(target.key(some))
        return summary(copy, await target.put_manifest(copy))


def _adopted(manifest: Manifest, layer_id: str, public_layers: tuple[str, ...]) -> Manifest:
    """The copy owns every chunk, also those that the original has inherited."""
    files = {
        name: replace(file, chunks=[replace(chunk, owner=layer_id) for chunk in file.chunks])
        for name, file in manifest.files.items()
    }
    return replace(manifest, id=layer_id, public_layers=public_layers, files=files)
