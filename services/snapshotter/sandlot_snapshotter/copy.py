"""Copies a layer from another region's store into ours, as the first of a new family."""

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
    ) -> Stored:
        if (peer := self._peers.get(foreign.region)) is None:
            message = f"this region's SANDLOT_PEER_STORES does not name {foreign.region}'s store"
            raise Failed(Cause.STORE_UNREACHABLE, message)
        source = Repository.of_family(peer, tenant_id, foreign.layer.family, target.keyring)
        return await self._copy(source, foreign.layer.id, target, layer_id, meter)

    async def _copy(
        self,
        source: Repository,
        source_id: str,
        target: Repository,
        layer_id: str,
        meter: ProgressMeter,
    ) -> Stored:
        if stored := await already_stored(target, layer_id):
            return stored
        return await source.read(
            source_id, lambda manifest: self._write(source, manifest, target, layer_id, meter)
        )

    async def _write(
        self,
        source: Repository,
        manifest: Manifest,
        target: Repository,
        layer_id: str,
        meter: ProgressMeter,
    ) -> Stored:
        """The copy owns every chunk, even those that the original inherited, under its own key."""
        beneath: tuple[str, ...] = ()
        if base := manifest.base:
            under = await self._copy(Repository(source.objects), base, self._public, base, meter)
            beneath = (base, *under.public_layers)
        chunks = manifest.chunks()
        meter.total_bytes += sum(chunk.size for chunk in chunks)
        secret, copies = target.secret(layer_id), dict[Chunk, Chunk]()

        async def transfer_chunk(chunk: Chunk) -> None:
            async with self._limits.chunks:
                frame = await source.frame(chunk)
                copies[chunk], data = await run_in_thread(
                    name_chunk, target.prefix, layer_id, frame, chunk.size, secret
                )
                await target.objects.put(target.key(copies[chunk]), data)
            meter.done_bytes += chunk.size

        async with self._limits.job_slot(meter.total_bytes):
            await for_each(chunks, transfer_chunk)
        copy = replace(manifest.with_chunks(copies), id=layer_id, public_layers=beneath)
        if some := next(iter(copy.chunks()), None):
            await target.objects.make_durable(target.key(some))
        return summary(copy, await target.put_manifest(copy))
