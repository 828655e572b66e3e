"""What the store holds: manifests and chunks, and their encodings. All of it blocks."""

import sys

import msgspec
from blake3 import blake3
from msgspec import Struct

from sandlot_shared.errors import Cause, Failed
from sandlot_shared.layers import DEVICE_STATE_FILE, DISK_FILE, MEMORY_FILE, Platform
from sandlot_shared.sizes import Size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

VERSION = 1
CHUNK_BYTES = 2 * 2**20
MAX_MANIFEST_BYTES = 96 * 2**20
FILES = (MEMORY_FILE, DEVICE_STATE_FILE, DISK_FILE)
_MAGIC = b"SANDLOTM"
_CHECKED_FROM = len(_MAGIC) + 32
_BODY_FROM = _CHECKED_FROM + 4
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    owner: str
    """The layer that wrote it, in whose folder it lives."""
    digest: str
    """BLAKE3 of the stored bytes, so one name never has two sizes."""
    size: int
    stored_size: int


class StoredFile(Struct, frozen=True, kw_only=True):
    length: int
    base_length: int = 0
    """Where no extent lies, the file equals the base's up to here, and is zero beyond."""
    chunks: list[Chunk] = []
    extents: bytes = b""


class Manifest(Struct, frozen=True, kw_only=True):
    id: str
    size: Size | None
    platform: Platform | None
    public_layers: tuple[str, ...]
    """The base, then what that rests on."""
    files: dict[str, StoredFile]

    @property
    def base(self) -> str | None:
        return self.public_layers[0] if self.public_layers else None

    def chunks(self) -> set[Chunk]:
        return {chunk for file in self.files.values() for chunk in file.chunks}


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.msgpack.encode(manifest)
    if len(body) > MAX_MANIFEST_BYTES:
        raise Failed(Cause.WORKER_ERROR, f"layer {manifest.id} is too large for one manifest")
    checked = VERSION.to_bytes(4, "little") + zstd.compress(body, options=_ZSTD_OPTIONS)
    return _MAGIC + blake3(checked).digest() + checked


def decode_manifest(data: memoryview, layer_id: str) -> Manifest:
    damaged = Failed(Cause.SNAPSHOT_DAMAGED, f"the manifest of layer {layer_id} is damaged")
    # The checksum covers the version, so that damage never passes for a newer format.
    if data[:_CHECKED_FROM] != _MAGIC + blake3(data[_CHECKED_FROM:]).digest():
        raise damaged
    if (version := int.from_bytes(data[_CHECKED_FROM:_BODY_FROM], "little")) > VERSION:
        raise Failed(
            Cause.WORKER_ERROR,
            f"layer {layer_id} was stored in format {version}, and this release reads {VERSION}",
        )
    try:
        body = _decompress(data[_BODY_FROM:], MAX_MANIFEST_BYTES)
        manifest = msgspec.msgpack.decode(body or b"", type=Manifest)
    except msgspec.DecodeError:
        raise damaged from None
    if manifest.id != layer_id or not manifest.files.keys() <= set(FILES):
        raise damaged
    return manifest


def encode_chunk(owner: str, content: bytearray) -> tuple[Chunk, bytes]:
    data = zstd.compress(content, options=_ZSTD_OPTIONS)
    return Chunk(owner, blake3(data).hexdigest(), len(content), len(data)), data


def decode_chunk(chunk: Chunk, data: memoryview) -> bytes | None:
    """None if the bytes are not this chunk's."""
    if blake3(data).hexdigest() != chunk.digest:
        return None
    content = _decompress(data, min(chunk.size, CHUNK_BYTES))
    return content if content is not None and len(content) == chunk.size else None


def _decompress(data: memoryview, limit_bytes: int) -> bytes | None:
    decompressor = zstd.ZstdDecompressor()
    try:
        content = decompressor.decompress(data, limit_bytes + 1)
    except zstd.ZstdError:
        return None
    return content if decompressor.eof else None
