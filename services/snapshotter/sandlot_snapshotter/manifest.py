"""What the store holds: manifests and chunks, and their encodings. All of it blocks.

Public layers are in clear. A tenant's layer has a key, which opens its manifest. The manifest
holds the key of each chunk, the inherited ones too, so a reader needs no other layer's key.
"""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import (
    DEVICE_STATE_FILE,
    DISK_FILE,
    DRIVE_CHANGES_FILE,
    MEMORY_FILE,
    Platform,
)
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.runtime.keys import derive

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

VERSION = 2
ENCRYPTED_SUFFIX = ".enc"
CHUNK_BYTES = 2 * 2**20
MAX_MANIFEST_BYTES = 96 * 2**20
FILES = (MEMORY_FILE, DEVICE_STATE_FILE, DRIVE_CHANGES_FILE, DISK_FILE)
_CLEAR_VERSION = 1
_MAGIC = b"SANDLOTM"
_CHECKED_FROM = len(_MAGIC) + 32
_BODY_FROM = _CHECKED_FROM + 4
_INDEX_FROM = _BODY_FROM + 4
_NONCE_BYTES = 12
# A chunk's key is a keyed hash of its place and content, so it encrypts only one message.
_CHUNK_NONCE = bytes(_NONCE_BYTES)
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}


class Chunk(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    owner: str
    """The layer that wrote it, in whose folder it lives."""
    digest: str
    """BLAKE3 of a clear chunk's stored bytes, or of an encrypted chunk's key.

    Either way the stored bytes decide it, so one name never has two sizes.
    """
    size: int
    stored_size: int
    key: bytes = b""
    """Empty for a clear chunk."""
    copied_from: str = ""
    """The chunk of another region of which it is a copy, so that a later copy can inherit it."""

    @property
    def name(self) -> str:
        return self.digest + ENCRYPTED_SUFFIX if self.key else self.digest


class StoredFile(Struct, frozen=True, kw_only=True):
    length: int
    base_length: int = 0
    """Bytes that no extent covers come from the base up to this offset, and are zero beyond it."""
    chunks: list[Chunk] = []
    extents: bytes = b""


class Manifest(Struct, frozen=True, kw_only=True):
    id: str
    size: Size | None
    platform: Platform | None
    public_layers: tuple[str, ...]
    """The public layers under this one: its base first, then that layer's base, and so on."""
    files: dict[str, StoredFile]

    @property
    def base(self) -> str | None:
        return self.public_layers[0] if self.public_layers else None

    def chunks(self) -> set[Chunk]:
        return {chunk for file in self.files.values() for chunk in file.chunks}

    def with_chunks(self, new: Mapping[Chunk, Chunk]) -> "Manifest":
        files = {
            name: replace(file, chunks=[new.get(chunk, chunk) for chunk in file.chunks])
            for name, file in self.files.items()
        }
        return replace(self, files=files)


class Index(NamedTuple):
    """What a manifest tells without a key: the names of its chunks, by their owner."""

    chunks: dict[str, list[str]]
    is_clear: bool


def encode_manifest(manifest: Manifest, prefix: str, key: bytes | None) -> bytes:
    """In clear if there is no key."""
    body = msgspec.msgpack.encode(manifest)
    if len(body) > MAX_MANIFEST_BYTES:
        raise Failed(Cause.WORKER_ERROR, f"layer {manifest.id} is too large for one manifest")
    if key is None:
        checked = _CLEAR_VERSION.to_bytes(4, "little") + _compress(body)
    else:
        index = _compress(msgspec.msgpack.encode(_names_by_owner(manifest)))
        header = VERSION.to_bytes(4, "little") + len(index).to_bytes(4, "little") + index
        nonce, associated = os.urandom(_NONCE_BYTES), _place(prefix, manifest.id) + header
        checked = header + nonce + _manifest_cipher(key).encrypt(nonce, _compress(body), associated)
    return _MAGIC + blake3(checked).digest() + checked


def decode_manifest(
    data: memoryview, prefix: str, layer_id: str, key: bytes | None, may_be_clear: bool
) -> Manifest:
    if _is_clear(data, layer_id):
        if not may_be_clear:
            raise _damaged(layer_id, "is in clear, but the layer was encrypted")
        return _decode_body(data[_BODY_FROM:], layer_id)
    nonce_from = _index_end(data)
    nonce, sealed = data[nonce_from:][:_NONCE_BYTES], data[nonce_from + _NONCE_BYTES :]
    if key is None or not sealed:
        raise _damaged(layer_id)
    associated = _place(prefix, layer_id) + data[_CHECKED_FROM:nonce_from]
    try:
        return _decode_body(_manifest_cipher(key).decrypt(nonce, sealed, associated), layer_id)
    except InvalidTag:
        raise _damaged(layer_id, "was altered, or its tenant's data key was lost") from None


def decode_index(data: memoryview, layer_id: str) -> Index:
    if _is_clear(data, layer_id):
        return Index(_names_by_owner(_decode_body(data[_BODY_FROM:], layer_id)), True)
    index = _decompress(data[_INDEX_FROM : _index_end(data)], MAX_MANIFEST_BYTES)
    try:
        return Index(msgspec.msgpack.decode(index or b"", type=dict[str, list[str]]), False)
    except msgspec.DecodeError:
        raise _damaged(layer_id) from None


def encode_chunk(
    prefix: str, owner: str, content: bytearray, secret: bytes | None
) -> tuple[Chunk, bytes]:
    return name_chunk(prefix, owner, _compress(content), len(content), secret)


def name_chunk(
    prefix: str, owner: str, frame: bytes | memoryview, size: int, secret: bytes | None
) -> tuple[Chunk, bytes]:
    """Turns a zstd frame into a chunk and its stored bytes, which are in clear without a secret.

    Equal frames in one place give equal chunks, so a repeated upload leaves nothing extra. Without
    the secret, neither the name nor the bytes can confirm a guess at the content.
    """
    if secret is None:
        return Chunk(owner, blake3(frame).hexdigest(), size, len(frame)), bytes(frame)
    place = _place(prefix, owner)
    key = blake3(place, key=derive(secret, "chunks")).update(frame).digest()
    data = AESGCM(key).encrypt(_CHUNK_NONCE, frame, place)
    return Chunk(owner, blake3(key).hexdigest(), size, len(data), key), data


def decode_frame(prefix: str, chunk: Chunk, data: memoryview) -> bytes | memoryview | None:
    """The chunk's zstd frame, or None if the bytes are not this chunk's."""
    if not chunk.key:
        return data if blake3(data).hexdigest() == chunk.digest else None
    try:
        return AESGCM(chunk.key).decrypt(_CHUNK_NONCE, data, _place(prefix, chunk.owner))
    except InvalidTag:
        return None


def decode_chunk(prefix: str, chunk: Chunk, data: memoryview) -> bytes | None:
    """The chunk's content, or None if the bytes are not this chunk's."""
    if (frame := decode_frame(prefix, chunk, data)) is None:
        return None
    content = _decompress(frame, min(chunk.size, CHUNK_BYTES))
    return content if content is not None and len(content) == chunk.size else None


def _place(prefix: str, layer_id: str) -> bytes:
    """Associated data that binds an object to its tenant, family and layer."""
    return f"{prefix}/{layer_id}/".encode()


def _manifest_cipher(layer_key: bytes) -> AESGCM:
    return AESGCM(derive(layer_key, "manifest"))


def _damaged(layer_id: str, how: str = "is damaged") -> Failed:
    return Failed(Cause.SNAPSHOT_DAMAGED, f"the manifest of layer {layer_id} {how}")


def _is_clear(data: memoryview, layer_id: str) -> bool:
    """Checks the manifest's checksum and version first."""
    # The checksum covers the version, so that damage never passes for a newer format.
    if data[:_CHECKED_FROM] != _MAGIC + blake3(data[_CHECKED_FROM:]).digest():
        raise _damaged(layer_id)
    if (version := int.from_bytes(data[_CHECKED_FROM:_BODY_FROM], "little")) > VERSION:
        raise Failed(
            Cause.WORKER_ERROR,
            f"layer {layer_id} was stored in format {version}, and this release reads {VERSION}",
        )
    return version == _CLEAR_VERSION


def _index_end(data: memoryview) -> int:
    return _INDEX_FROM + int.from_bytes(data[_BODY_FROM:_INDEX_FROM], "little")


def _decode_body(frame: bytes | memoryview, layer_id: str) -> Manifest:
    try:
        body = _decompress(frame, MAX_MANIFEST_BYTES)
        manifest = msgspec.msgpack.decode(body or b"", type=Manifest)
    except msgspec.DecodeError:
        raise _damaged(layer_id) from None
    if manifest.id != layer_id or not manifest.files.keys() <= set(FILES):
        raise _damaged(layer_id)
    # A clear manifest can be forged, and the layer cache holds every tenant's layers beside the
    # public ones. So a base with such an id would hand one tenant's files to another's guest.
    if any(is_id(each, Kind.LAYER) for each in manifest.public_layers):
        raise _damaged(layer_id, "names a tenant's layer as a public one")
    return manifest


def _names_by_owner(manifest: Manifest) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for chunk in manifest.chunks():
        names.setdefault(chunk.owner, []).append(chunk.name)
    # Sorted, so that the order does not tell where in a file a chunk lies.
    return {owner: sorted(names[owner]) for owner in sorted(names)}


def _compress(data: bytes | bytearray) -> bytes:
    return zstd.compress(data, options=_ZSTD_OPTIONS)


def _decompress(data: bytes | memoryview, limit_bytes: int) -> bytes | None:
    decompressor = zstd.ZstdDecompressor()
    try:
        content = decompressor.decompress(data, limit_bytes + 1)
    except zstd.ZstdError:
        return None
    return content if decompressor.eof else None
