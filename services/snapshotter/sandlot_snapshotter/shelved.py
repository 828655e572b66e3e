"""Reads a layer on the shelf. All of it blocks."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import closing, suppress

import msgspec

from sandlot_shared.errors import Cause, Failed
from sandlot_shared.layers import (
    DESCRIPTION_FILE,
    DISK_FILE,
    FORMAT,
    STORED_MARK,
    Description,
    Range,
    Shelf,
)
from sandlot_snapshotter.archive import checked
from sandlot_snapshotter.extents import PAGE, Ranges
from sandlot_snapshotter.manifest import FILES


class NotOnShelf(Failed):
    def __init__(self, layer_id: str) -> None:
        super().__init__(Cause.WORKER_ERROR, f"layer {layer_id} is not on this worker's shelf")


class _Changes(msgspec.Struct):
    changed: dict[str, msgspec.Raw] = {}


class OpenLayer:
    """Stays readable even if the worker evicts the layer.

    Made before it is opened, so that a job canceled during `open` still has it to close.
    """

    description: Description

    def __init__(self) -> None:
        self.changed: dict[str, Ranges] = {}
        self.descriptors: dict[str, int] = {}

    def open(self, shelf: Shelf, layer_id: str) -> None:
        content = _read_description(shelf, layer_id)
        self.description = _describe(content, layer_id)
        for name in FILES:
            with suppress(FileNotFoundError):
                self.descriptors[name] = fd = os.open(shelf.folder(layer_id) / name, os.O_RDONLY)
                # Reading ahead of scattered pages would read most of the file.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        # Eviction renames the folder, so if the disk, opened last, was there, none was missed.
        if DISK_FILE not in self.descriptors:
            raise NotOnShelf(layer_id)
        for name, raw in msgspec.json.decode(content, type=_Changes).changed.items():
            if name in self.descriptors:
                length = os.fstat(self.descriptors[name]).st_size
                self.changed[name] = Ranges(_whole_pages(raw, length)).coarsened()

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


def describe(shelf: Shelf, layer_id: str) -> Description:
    """Without `changed`, which can be large."""
    return _describe(_read_description(shelf, layer_id), layer_id)


def bytes_to_store(shelf: Shelf, layer_id: str) -> int:
    """An estimate that holds if the parent is in the store."""
    with closing(OpenLayer()) as layer:
        layer.open(shelf, layer_id)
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


def mark_stored(shelf: Shelf, layer_id: str) -> None:
    """The layer is safe without the mark, which only lets the worker evict it."""
    with suppress(OSError):
        os.close(os.open(shelf.folder(layer_id) / STORED_MARK, os.O_CREAT | os.O_RDONLY, 0o444))


def _read_description(shelf: Shelf, layer_id: str) -> bytes:
    try:
        return (shelf.folder(checked(layer_id)) / DESCRIPTION_FILE).read_bytes()
    except FileNotFoundError:
        raise NotOnShelf(layer_id) from None


def _describe(content: bytes, layer_id: str) -> Description:
    fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    fields.pop("changed", None)
    if "format" in fields and msgspec.json.decode(fields["format"], type=int) > FORMAT:
        raise Failed(Cause.WORKER_ERROR, f"layer {layer_id} is of a newer format than {FORMAT}")
    return msgspec.json.decode(msgspec.json.encode(fields), type=Description)


def _whole_pages(ranges: msgspec.Raw, file_length: int) -> Iterator[Range]:
    """One at a time: decoded at once, a large guest's ranges would outweigh the process."""
    numbers = (int(match[0]) for match in re.finditer(rb"\d+", memoryview(ranges)))
    for offset, length in zip(numbers, numbers, strict=True):
        start, end = offset - offset % PAGE, -(-(offset + length) // PAGE) * PAGE
        yield start, min(end, file_length) - start
