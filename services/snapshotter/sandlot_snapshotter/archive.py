"""Layers in the object store: their keys, manifests and chunks."""

import re
from contextlib import suppress
from dataclasses import dataclass

from sandlot_shared.errors import Cause, Failed
from sandlot_snapshotter.concurrency import blocking, for_each
from sandlot_snapshotter.manifest import (
    MAX_MANIFEST_BYTES,
    Chunk,
    Manifest,
    decode_chunk,
    decode_manifest,
    encode_manifest,
)
from sandlot_snapshotter.objects import Objects

MANIFEST = "manifest"
DAMAGE_MARK = ".damaged"
_DATABASE_KEY = "database-id"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")


def checked(name: str | None) -> str:
    """An id that is safe as one step of a key or a path."""
    if name is None or not _NAME.fullmatch(name):
        raise Failed(Cause.WORKER_ERROR, f"{name!r:.140} is not a valid id")
    return name


async def recorded_database(objects: Objects) -> str | None:
    data = await objects.get(_DATABASE_KEY, 1024)
    return None if data is None else bytes(data).decode(errors="replace").strip()


async def check_database(objects: Objects, database_id: str) -> None:
    """Another database knows nothing of these layers, and would have them collected."""
    if not database_id:
        raise Failed(Cause.WORKER_ERROR, "the order names no database")
    if (recorded := await recorded_database(objects)) is None:
        await objects.put_if_absent(_DATABASE_KEY, f"{database_id}\n".encode())
        recorded = await recorded_database(objects)
    if recorded != database_id:
        raise Failed(
            Cause.STORE_UNREACHABLE,
            f"the object store belongs to another database ({recorded}, not {database_id}), so "
            "nothing is stored or collected; restore that database or change SANDLOT_STORE_URL",
        )


@dataclass(frozen=True)
class Archive:
    """One family's layers, or the public ones. No manifest can name a chunk outside its own."""

    objects: Objects
    prefix: str = "public"

    @classmethod
    def of_family(cls, objects: Objects, tenant_id: str | None, family: str | None) -> "Archive":
        return cls(objects, f"tenants/{checked(tenant_id)}/{checked(family)}")

    @property
    def is_public(self) -> bool:
        return self.prefix == "public"

    def folder(self, layer_id: str) -> str:
        return f"{self.prefix}/{checked(layer_id)}"

    def key(self, chunk: Chunk) -> str:
        return f"{self.folder(chunk.owner)}/{checked(chunk.digest)}"

    def manifest_key(self, layer_id: str) -> str:
        return f"{self.folder(layer_id)}/{MANIFEST}"

    async def manifest(self, layer_id: str) -> Manifest | None:
        data = await self.objects.get(self.manifest_key(layer_id), MAX_MANIFEST_BYTES)
        return None if data is None else await blocking(decode_manifest, data, layer_id)

    async def whole_manifest(self, layer_id: str) -> Manifest:
        if manifest := await self.manifest(layer_id):
            return manifest
        raise Failed(Cause.SNAPSHOT_DAMAGED, f"the manifest of layer {layer_id} is missing")

    async def sound_manifest(self, layer_id: str) -> Manifest | None:
        """None for a damaged one too."""
        try:
            return await self.manifest(layer_id)
        except Failed as failure:
            if failure.cause is not Cause.SNAPSHOT_DAMAGED:
                raise
            return None

    async def put_manifest(self, manifest: Manifest) -> int:
        """Returns its size in the store."""
        key, data = self.manifest_key(manifest.id), await blocking(encode_manifest, manifest)
        await self.objects.put(key, data)
        await self.objects.settle(key)
        return len(data)

    async def content(self, chunk: Chunk) -> bytes:
        return (await self.stored_and_content(chunk))[1]

    async def stored_and_content(self, chunk: Chunk) -> tuple[memoryview, bytes]:
        data = await self.objects.get(self.key(chunk), chunk.stored_size)
        content = None if data is None else await blocking(decode_chunk, chunk, data)
        if data is not None and content is not None:
            return data, content
        if data is not None:
            # Marked, not deleted: the fault may lie on the way here and not in the store.
            with suppress(Failed):
                await self.objects.put(self.key(chunk) + DAMAGE_MARK, b"\n")
        problem = "missing" if data is None else "damaged"
        raise Failed(
            Cause.SNAPSHOT_DAMAGED, f"chunk {chunk.digest} of layer {chunk.owner} is {problem}"
        )

    async def lost_chunks(self, manifest: Manifest) -> set[Chunk]:
        """Those that are missing, of the wrong size, or marked as damaged."""
        by_owner: dict[str, list[Chunk]] = {}
        for chunk in manifest.chunks():
            by_owner.setdefault(chunk.owner, []).append(chunk)
        lost: set[Chunk] = set()

        async def look(owner: str) -> None:
            sizes = await self.objects.sizes(self.folder(owner))
            for chunk in by_owner[owner]:
                marked = chunk.digest + DAMAGE_MARK in sizes
                if marked or sizes.get(chunk.digest) != chunk.stored_size:
                    lost.add(chunk)

        await for_each(by_owner, look)
        return lost
