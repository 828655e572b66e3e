"""Reads a layer in the layer cache. All of it blocks."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress

import msgspec

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol.layers import (
    DESCRIPTION_FILE,
    DISK_FILE,
    FORMAT,
    STORED_MARK,
    Description,
    LayerCache,
    Range,
)
from sandlot_snapshotter.extents import PAGE, Ranges
from sandlot_snapshotter.manifest import FILES
from sandlot_snapshotter.repository import checked_id


class NotCached(Failed):
    def __init__(self, layer_id: str) -> None:
        super().__init__(
            Cause.WORKER_ERROR, f"layer {layer_id} is not in this worker's layer cache"
        )


class _Changes(msgspec.Struct):
    changed: dict[str, msgspec.Raw] = {}


class OpenLayer:
    """A layer's open files, which stay readable even if the worker evicts the layer.

    `open` is separate from the constructor, so that a job canceled during it can still close the
    files.
    """

    description: Description

    def __init__(self) -> None:
        self.changed: dict[str, Ranges] = {}
        self.descriptors: dict[str, int] = {}

    def open(self, layer_cache: LayerCache, layer_id: str) -> None:
        content = _read_description(layer_cache, layer_id)
        self.description = _describe(content, layer_id)
        for name in FILES:
            with suppress(FileNotFoundError):
                self.descriptors[name] = fd = os.open(
                    layer_cache.folder(layer_id) / name, os.O_RDONLY
                )
                # Reading ahead of scattered pages would read most of the file.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        # Eviction renames the folder, so if the disk, opened last, was there, none was missed.
        if DISK_FILE not in self.descriptors:
            raise NotCached(layer_id)
        for name, raw in msgspec.json.decode(content, type=_Changes).changed.items():
            if name in self.descriptors:
                length = os.fstat(self.descriptors[name]).st_size
                self.changed[name] = Ranges(_whole_pages(raw, length)).coarsened()

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


def describe(layer_cache: LayerCache, layer_id: str) -> Description:
    """The layer's description without `changed`, which can be large."""
    return _describe(_read_description(layer_cache, layer_id), layer_id)


def bytes_to_store(layer_cache: LayerCache, layer_id: str) -> int:
    """Estimates the bytes to upload, assuming that the parent is already in the store."""
    with closing(OpenLayer()) as layer:
        layer.open(layer_cache, layer_id)
        return sum(
            layer.changed[name].total_bytes() if name in layer.changed else allocated_bytes(fd)
            for name, fd in layer.descriptors.items()
        )


def allocated_bytes(fd: int) -> int:
    return os.fstat(fd).st_blocks * 512


def next_data(fd: int, offset: int) -> int | None:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno == errno.ENXIO:
            return None
        raise


def mark_stored(layer_cache: LayerCache, layer_id: str) -> None:
    """Marks the layer as evictable.

    Errors are ignored, since the layer is safe without the mark.
    """
    with suppress(OSError):
        os.close(
            os.open(layer_cache.folder(layer_id) / STORED_MARK, os.O_CREAT | os.O_RDONLY, 0o444)
        )


def _read_description(layer_cache: LayerCache, layer_id: str) -> bytes:
    try:
        return (layer_cache.folder(checked_id(layer_id)) / DESCRIPTION_FILE).read_bytes()
    except FileNotFoundError:
        raise NotCached(layer_id) from None


def _describe(content: bytes, layer_id: str) -> Description:
    fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    fields.pop("changed", None)
    if "format" in fields and msgspec.json.decode(fields["format"], type=int) > FORMAT:
        raise Failed(Cause.WORKER_ERROR, f"layer {layer_id} is of a newer format than {FORMAT}")
    return msgspec.json.decode(msgspec.json.encode(fields), type=Description)


def _whole_pages(ranges: msgspec.Raw, file_length: int) -> Iterator[Range]:
    """Rounds the ranges out to pages, parsing them lazily: a large guest's list is huge."""
    numbers = (int(match[0]) for match in re.finditer(rb"\d+", memoryview(ranges)))
    for offset, length in zip(numbers, numbers, strict=True):
        start, end = offset - offset % PAGE, -(-(offset + length) // PAGE) * PAGE
        yield start, min(end, file_length) - start
