"""Checks and copies stored layers without their keys. It never writes to the source."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from blake3 import blake3

from sandlot_cli.errors import CliError
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.store.state.backups import LayerRef, Layers
from sandlot_snapshotter.concurrency import for_each
from sandlot_snapshotter.manifest import (
    CHUNK_BYTES,
    ENCRYPTED_SUFFIX,
    MAX_MANIFEST_BYTES,
    Index,
    decode_index,
)
from sandlot_snapshotter.object_store import FolderObjectStore, ObjectStore, open_object_store
from sandlot_snapshotter.repository import MANIFEST, Repository, checked_id

# Compression and encryption add far less than this to a chunk.
_MAX_CHUNK_BYTES = 2 * CHUNK_BYTES


def open_source(location: Path | str) -> ObjectStore:
    """Unlike a snapshotter, this neither creates a folder nor changes its mode."""
    if not isinstance(location, Path):
        return open_object_store(location, "")
    if not location.is_dir():
        raise CliError(f"the store {location} is missing")
    return FolderObjectStore(location)


async def inventory(objects: ObjectStore) -> tuple[Layers, list[LayerRef]]:
    """The store's layers that have a manifest, and the folders of all tenants' layers."""
    whole, folders, public = [], set(), []
    for key in [*await objects.list_keys("tenants"), *await objects.list_keys("public")]:
        match key.split("/"):
            case ["tenants", tenant_id, family, layer_id, name]:
                folders.add(layer := LayerRef(tenant_id, family, layer_id))
                whole += [layer] if name == MANIFEST else []
            case ["public", digest, name] if name == MANIFEST:
                public.append(digest)
    return Layers(whole, public), sorted(folders)


class LayerCopier:
    """Without a target, it only checks that each layer's manifest and chunks are there."""

    def __init__(self, source: ObjectStore, target: ObjectStore | None) -> None:
        self._source = source
        self._target = target
        self._names: dict[str, set[str]] = {}
        """By folder, the objects that need no more work."""

    async def run(self, layers: Layers, on_progress: Callable[[int], None]) -> dict[str, str]:
        """Returns what is wrong with each layer that is not whole, by its id."""
        work = [(Repository(self._source), digest) for digest in layers.public]
        for each in layers.of_tenants:
            work.append((Repository.of_family(self._source, each.tenant_id, each.family), each.id))
        problems = {}
        for done, (repository, layer_id) in enumerate(work):
            on_progress(100 * done // len(work))
            try:
                await self._copy_layer(repository, layer_id)
            except Failed as failure:
                if failure.cause is not Cause.SNAPSHOT_DAMAGED:
                    raise
                problems[layer_id] = failure.message
        return problems

    async def _copy_layer(self, repository: Repository, layer_id: str) -> None:
        key = repository.manifest_key(layer_id)
        manifest, index = await self._manifest(key, layer_id)
        try:
            await self._copy_chunks(repository, index)
        except Failed:
            if not index.is_clear:
                raise
            # The layer may have been encrypted meanwhile, which deletes its clear chunks.
            self._names.clear()
            manifest, index = await self._manifest(key, layer_id)
            await self._copy_chunks(repository, index)
        if self._target:
            await self._target.put(key, manifest)
            await self._target.make_durable(key)

    async def _manifest(self, key: str, layer_id: str) -> tuple[bytes, Index]:
        if (data := await self._source.get(key, MAX_MANIFEST_BYTES)) is None:
            raise Failed(Cause.SNAPSHOT_DAMAGED, f"the manifest of layer {layer_id} is missing")
        return bytes(data), decode_index(data, layer_id)

    async def _copy_chunks(self, repository: Repository, index: Index) -> None:
        for owner, names in index.chunks.items():
            folder = repository.folder(owner)
            if not self._names.get(folder, set()).issuperset(names):
                # A name decides a chunk's content, so one that the target has is not copied again.
                self._names[folder] = set(await (self._target or self._source).sizes(folder))
            wanted = [name for name in names if name not in self._names[folder]]
            await for_each(wanted, partial(self._copy_chunk, folder))
            self._names[folder].update(wanted)
            if wanted and self._target:
                await self._target.make_durable(f"{folder}/{wanted[0]}")

    async def _copy_chunk(self, folder: str, name: str) -> None:
        key, digest = f"{folder}/{name}", checked_id(name.removesuffix(ENCRYPTED_SUFFIX))
        if not (data := await self._source.get(key, _MAX_CHUNK_BYTES)):
            raise Failed(Cause.SNAPSHOT_DAMAGED, f"{key} is missing")
        if name == digest and blake3(data).hexdigest() != digest:
            raise Failed(Cause.SNAPSHOT_DAMAGED, f"{key} is damaged")
        if self._target:
            await self._target.put(key, bytes(data))
