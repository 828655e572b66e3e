"""Copies a layer from another region's store into ours, into a family of our own."""

from collections.abc import Mapping

from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.events import ForeignLayer
from sandlot_snapshotter.concurrency import Limits, ProgressMeter, for_each, run_in_thread
from sandlot_snapshotter.manifest import Chunk, Manifest, name_chunk
from sandlot_snapshotter.object_store import ObjectStore
from sandlot_snapshotter.repository import Repository
from sandlot_snapshotter.store import Stored, already_stored, summary


class Copier:
    def __init__(
        self, public: Repository, peers: Mapping[str, ObjectStore], limits: Limits
    ) -> None:
        self._public = public
        self._peers = peers
        self._limits = limits

    async def copy(
        self,
        foreign: ForeignLayer,
        tenant_id: str,
        target: Repository,
        layer_id: str,
        meter: ProgressMeter,
        parent_id: str | None = None,
    ) -> Stored:
        """`parent_id` is an earlier copy in the target's family. What it has is not sent again."""
        if (peer := self._peers.get(foreign.region)) is None:
            message = f"this region's SANDLOT_PEER_STORES does not name {foreign.region}'s store"
            raise Failed(Cause.STORE_UNREACHABLE, message)
        source = Repository.of_family(peer, tenant_id, foreign.layer.family, target.keyring)
        return await self._copy(source, foreign.layer.id, target, layer_id, meter, parent_id)

    async def _copy(
        self,
        source: Repository,
        source_id: str,
        target: Repository,
        layer_id: str,
        meter: ProgressMeter,
        parent_id: str | None = None,
    ) -> Stored:
        if stored := await already_stored(target, layer_id):
            return stored
        kept = await _copies_in(target, parent_id) if parent_id else {}
        return await source.read(
            source_id, lambda manifest: self._write(source, manifest, target, layer_id, meter, kept)
        )

    async def _write(
        self,
        source: Repository,
        manifest: Manifest,
        target: Repository,
        layer_id: str,
        meter: ProgressMeter,
        kept: Mapping[str, Chunk],
    ) -> Stored:
        """The copy owns each chunk that is not `kept`, even one that the original inherited."""
        beneath: tuple[str, ...] = ()
        if base := manifest.base:
            under = await self._copy(Repository(source.objects), base, self._public, base, meter)
            beneath = (base, *under.public_layers)
        copies = {each: kept[_origin(each)] for each in manifest.chunks() if _origin(each) in kept}
        chunks = manifest.chunks() - copies.keys()
        meter.total_bytes += sum(chunk.size for chunk in chunks)
        secret = target.secret(layer_id)

        async def transfer_chunk(chunk: Chunk) -> None:
            async with self._limits.chunks:
                frame = await source.frame(chunk)
                made, data = await run_in_thread(
                    name_chunk, target.prefix, layer_id, frame, chunk.size, secret
                )
                await target.objects.put(target.key(made), data)
            copies[chunk] = made if target.is_public else replace(made, copied_from=_origin(chunk))
            meter.done_bytes += chunk.size

        async with self._limits.job_slot(meter.total_bytes):
            await for_each(chunks, transfer_chunk)
        copy = replace(manifest.with_chunks(copies), id=layer_id, public_layers=beneath)
        if some := next((copies[each] for each in chunks), None):
            await target.objects.make_durable(target.key(some))
        return summary(copy, await target.put_manifest(copy))


async def _copies_in(target: Repository, layer_id: str) -> dict[str, Chunk]:
    """An earlier copy's intact chunks, by their origin."""
    if (manifest := await target.intact_manifest(layer_id)) is None:
        return {}
    intact = manifest.chunks() - await target.lost_chunks(manifest)
    return {each.copied_from: each for each in intact if each.copied_from}


def _origin(chunk: Chunk) -> str:
    return f"{chunk.owner}/{chunk.digest}"
