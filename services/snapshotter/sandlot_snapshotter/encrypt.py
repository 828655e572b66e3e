"""Encrypts, in place, a family's layers that an earlier release stored in clear.

Each layer gets encrypted chunks beside its clear ones, and then its manifest is replaced in one
step. Clear chunks are deleted last, once no manifest names them. So every layer is whole after a
crash at any point, and a new run does the rest. Around it:

- A fetch or a copy that loses a clear chunk starts again from the encrypted manifest.
- A store never inherits a clear chunk.
- A collection keeps all encrypted chunks in a folder that a live clear manifest refers to.
- Another run writes the same chunks under the same names, since their encryption is deterministic.
"""

from functools import partial
from typing import NamedTuple

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_snapshotter.concurrency import Limits, for_each, run_in_thread
from sandlot_snapshotter.manifest import ENCRYPTED_SUFFIX, Chunk, Manifest, name_chunk
from sandlot_snapshotter.repository import DAMAGE_MARK, MANIFEST, Repository


class Outcome(NamedTuple):
    encrypted: list[str]
    cleaned: list[str]
    error: str | None


class FamilyEncryption:
    def __init__(self, repository: Repository, secret: bytes, limits: Limits) -> None:
        self._repository = repository
        self._secret = secret
        self._limits = limits
        self._twins: dict[Chunk, Chunk] = {}
        """The encrypted form of each clear chunk so far. Layers that shared one go on sharing."""

    async def run(self, layers: list[str], clear: list[str], in_use: set[str]) -> Outcome:
        """A damaged layer stays as it is, with its chunks, and does not hold up the others."""
        encrypted, damaged, error = [], [], None
        for layer_id in clear:
            try:
                await self._encrypt(layer_id, layer_id in in_use)
                encrypted.append(layer_id)
            except Failed as failure:
                if failure.cause is not Cause.SNAPSHOT_DAMAGED:
                    return Outcome(encrypted, [], failure.message)
                damaged.append(layer_id)
                error = failure.message
        try:
            return Outcome(encrypted, await self._clean(layers, damaged), error)
        except Failed as failure:
            return Outcome(encrypted, [], failure.message)

    async def _encrypt(self, layer_id: str, is_in_use: bool) -> None:
        repository = self._repository
        index = await repository.index(layer_id)
        if index is None and not is_in_use:
            return  # It was collected, or its store never finished.
        if index and index.is_clear:
            await repository.read(layer_id, partial(self._rewrite, layer_id))
        else:
            # A run that replaced the manifest may have died before making it durable.
            await repository.require_manifest(layer_id)
            await repository.objects.make_durable(repository.manifest_key(layer_id))

    async def _rewrite(self, layer_id: str, manifest: Manifest) -> None:
        repository = self._repository
        chunks = {chunk for chunk in manifest.chunks() if not chunk.key}
        await for_each(chunks - self._twins.keys(), self._encrypt_chunk)
        for one_per_folder in {chunk.owner: self._twins[chunk] for chunk in chunks}.values():
            await repository.objects.make_durable(repository.key(one_per_folder))
        crash_point("snapshotter.encrypt.before_manifest")
        data = await repository.encoded(manifest.with_chunks(self._twins))
        await repository.objects.replace(repository.manifest_key(layer_id), data)
        await repository.objects.make_durable(repository.manifest_key(layer_id))
        crash_point("snapshotter.encrypt.after_manifest")

    async def _encrypt_chunk(self, chunk: Chunk) -> None:
        repository = self._repository
        async with self._limits.chunks:
            frame = await repository.frame(chunk)
            twin, data = await run_in_thread(
                name_chunk, repository.prefix, chunk.owner, frame, chunk.size, self._secret
            )
            # A layer that an earlier run finished may already depend on this object.
            await repository.objects.replace(repository.key(twin), data)
        self._twins[chunk] = twin
        crash_point("snapshotter.encrypt.chunk")

    async def _clean(self, layers: list[str], damaged: list[str]) -> list[str]:
        """Deletes the clear chunks that no damaged layer names. Returns the folders with none left.

        Deletes nothing if it cannot tell which chunks a damaged layer names.
        """
        needed: dict[str, set[str]] = {layer_id: set() for layer_id in damaged}
        for layer_id in damaged:
            if (index := await self._repository.index(layer_id)) is None:
                return []
            for owner, names in index.chunks.items():
                needed.setdefault(owner, set()).update(names)
        objects = self._repository.objects
        for layer_id in layers:
            folder, keep = self._repository.folder(layer_id), needed.get(layer_id, set())
            unwanted = [
                f"{folder}/{name}"
                for name in await objects.sizes(folder)
                if (stem := name.removesuffix(DAMAGE_MARK)) not in keep
                and not (name == MANIFEST or stem.endswith(ENCRYPTED_SUFFIX))
            ]
            await for_each(unwanted, objects.delete)
            await objects.sweep(folder)
            crash_point("snapshotter.encrypt.cleaned")
        return [layer_id for layer_id in layers if layer_id not in needed]
