"""Layers in the object store: their keys, manifests and chunks."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_snapshotter.concurrency import for_each, run_in_thread
from sandlot_snapshotter.manifest import (
    MAX_MANIFEST_BYTES,
    Chunk,
    Index,
    Manifest,
    decode_chunk,
    decode_frame,
    decode_index,
    decode_manifest,
    encode_manifest,
)
from sandlot_snapshotter.object_store import DATABASE_KEY, ObjectStore

T = TypeVar("T")

MANIFEST = "manifest"
DAMAGE_MARK = ".damaged"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")


def checked_id(name: str | None) -> str:
    """Returns the id if it is safe as one component of a key or a path, and fails otherwise."""
    if name is None or not _NAME.fullmatch(name):
        raise Failed(Cause.WORKER_ERROR, f"{name!r:.140} is not a valid id")
    return name


async def recorded_database(objects: ObjectStore) -> str | None:
    data = await objects.get(DATABASE_KEY, 1024)
    return None if data is None else bytes(data).decode(errors="replace").strip()


async def check_database(objects: ObjectStore, database_id: str) -> None:
    """Binds the store to one database, since another one would collect these layers as garbage."""
    if not database_id:
        raise Failed(Cause.WORKER_ERROR, "the order names no database")
    if (recorded := await recorded_database(objects)) is None:
        await objects.put_if_absent(DATABASE_KEY, f"{database_id}\n".encode())
        recorded = await recorded_database(objects)
    if recorded != database_id:
        raise Failed(
            Cause.STORE_UNREACHABLE,
            f"the object store belongs to another database ({recorded}, not {database_id}), so "
            "nothing is stored or collected; restore that database or change SANDLOT_STORE_URL",
        )


@dataclass(frozen=True)
class Keyring:
    """What an order lets a snapshotter read and write of a tenant's layers."""

    keys: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    may_be_clear: Collection[str] = ()
    """For any other layer, a clear manifest is a forgery."""


@dataclass(frozen=True)
class Repository:
    """The layers of one family, or the public ones. Manifests name only chunks of their own."""

    objects: ObjectStore
    prefix: str = "public"
    keyring: Keyring = Keyring()

    @classmethod
    def of_family(
        cls,
        objects: ObjectStore,
        tenant_id: str | None,
        family: str | None,
        keyring: Keyring | None = None,
    ) -> "Repository":
        return cls(
            objects, f"tenants/{checked_id(tenant_id)}/{checked_id(family)}", keyring or Keyring()
        )

    @property
    def is_public(self) -> bool:
        return self.prefix == "public"

    def folder(self, layer_id: str) -> str:
        return f"{self.prefix}/{checked_id(layer_id)}"

    def key(self, chunk: Chunk) -> str:
        checked_id(chunk.digest)
        return f"{self.folder(chunk.owner)}/{chunk.name}"

    def secret(self, layer_id: str) -> bytes | None:
        """The key with which to write a layer. Only a public one is written without."""
        if self.is_public:
            return None
        if (key := self.keyring.keys.get(layer_id)) is None:
            raise Failed(Cause.WORKER_ERROR, f"the order has no key for layer {layer_id}")
        return key

    def manifest_key(self, layer_id: str) -> str:
        return f"{self.folder(layer_id)}/{MANIFEST}"

    async def manifest(self, layer_id: str) -> Manifest | None:
        data = await self.objects.get(self.manifest_key(layer_id), MAX_MANIFEST_BYTES)
        if data is None:
            return None
        key = self.keyring.keys.get(layer_id)
        may_be_clear = self.is_public or layer_id in self.keyring.may_be_clear
        return await run_in_thread(decode_manifest, data, self.prefix, layer_id, key, may_be_clear)

    async def index(self, layer_id: str) -> Index | None:
        """The chunks that a layer's manifest names. This needs no key."""
        data = await self.objects.get(self.manifest_key(layer_id), MAX_MANIFEST_BYTES)
        return None if data is None else await run_in_thread(decode_index, data, layer_id)

    async def read(
        self,
        layer_id: str,
        reader: Callable[[Manifest], Awaitable[T]],
        manifest: Manifest | None = None,
    ) -> T:
        """Runs `reader` on the manifest, and again if the layer was encrypted meanwhile.

        The clear chunks that the first manifest named may be gone by then. A caller that has just
        read the manifest can pass it.
        """
        manifest = manifest or await self.require_manifest(layer_id)
        try:
            return await reader(manifest)
        except Failed as failure:
            is_damage = failure.cause is Cause.SNAPSHOT_DAMAGED
            if not (is_damage and layer_id in self.keyring.may_be_clear):
                raise
            if (newer := await self.require_manifest(layer_id)) == manifest:
                raise
        return await reader(newer)

    async def require_manifest(self, layer_id: str) -> Manifest:
        if manifest := await self.manifest(layer_id):
            return manifest
        raise Failed(Cause.SNAPSHOT_DAMAGED, f"the manifest of layer {layer_id} is missing")

    async def intact_manifest(self, layer_id: str) -> Manifest | None:
        """The manifest, or None if it is missing or damaged."""
        try:
            return await self.manifest(layer_id)
        except Failed as failure:
            if failure.cause is not Cause.SNAPSHOT_DAMAGED:
                raise
            return None

    async def encoded(self, manifest: Manifest) -> bytes:
        return await run_in_thread(encode_manifest, manifest, self.prefix, self.secret(manifest.id))

    async def put_manifest(self, manifest: Manifest) -> int:
        """Stores the manifest durably, and returns its stored size."""
        key, data = self.manifest_key(manifest.id), await self.encoded(manifest)
        await self.objects.put(key, data)
        await self.objects.make_durable(key)
        return len(data)

    async def unpack(self, chunk: Chunk, write: Callable[[bytes], None]) -> None:
        """Calls `write` with the verified content, in the thread that decodes it.

        So there is at most one decoded chunk for each thread, however many are being downloaded.
        """

        def decode(prefix: str, chunk: Chunk, data: memoryview) -> Chunk | None:
            if (content := decode_chunk(prefix, chunk, data)) is None:
                return None
            write(content)
            return chunk

        await self._decoded(chunk, decode)

    async def frame(self, chunk: Chunk) -> bytes | memoryview:
        """The chunk's content, verified but still compressed."""
        return await self._decoded(chunk, decode_frame)

    async def _decoded(
        self, chunk: Chunk, decode: Callable[[str, Chunk, memoryview], T | None]
    ) -> T:
        data = await self.objects.get(self.key(chunk), chunk.stored_size)
        decoded = None if data is None else await run_in_thread(decode, self.prefix, chunk, data)
        if decoded is not None:
            return decoded
        if data is not None:
            # Mark it rather than delete it: the damage may have happened in transit.
            with suppress(Failed):
                await self.objects.put(self.key(chunk) + DAMAGE_MARK, b"\n")
        problem = "missing" if data is None else "damaged"
        raise Failed(
            Cause.SNAPSHOT_DAMAGED, f"chunk {chunk.digest} of layer {chunk.owner} is {problem}"
        )

    async def lost_chunks(self, manifest: Manifest) -> set[Chunk]:
        """The manifest's chunks that are missing, of the wrong size, or marked as damaged."""
        by_owner: dict[str, list[Chunk]] = {}
        for chunk in manifest.chunks():
            by_owner.setdefault(chunk.owner, []).append(chunk)
        lost: set[Chunk] = set()

        async def check_owner(owner: str) -> None:
            sizes = await self.objects.sizes(self.folder(owner))
            for chunk in by_owner[owner]:
                marked = chunk.name + DAMAGE_MARK in sizes
                if marked or sizes.get(chunk.name) != chunk.stored_size:
                    lost.add(chunk)

        await for_each(by_owner, check_owner)
        return lost
