"""Saves, with a VM's memory, what its guest has written to volumes that it only reads.

A reader's drive is a throwaway copy, but it does change: a mount replays the journal of a version
that was committed while its writer was busy, and root can mount it for writing. The guest's memory
agrees with the changed drive, so a restore must bring those changes back.

The file has the changed bytes, their index as JSON, and the index's length. All of this blocks.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from sandlot_shared.protocol.layers import Range
from sandlot_worker.microvm.host.extents import changed_ranges
from sandlot_worker.microvm.volumes.drive import Drive

_LENGTH_BYTES = 8


def save(drives: Mapping[int, Drive], target: Path) -> None:
    """The VM must be paused."""
    index: dict[int, list[Range]] = {}
    at = 0
    with target.open("xb") as saved:
        for number, drive in drives.items():
            parent = drive.lineage.parent_disk
            index[number] = (
                changed_ranges(drive.file, parent) if parent else [(0, drive.size_bytes)]
            )
            with drive.file.open("rb") as file:
                for offset, length in index[number]:
                    _copy(file.fileno(), offset, length, saved.fileno(), at)
                    at += length
        encoded = msgspec.json.encode(index)
        saved.seek(at)
        saved.write(encoded + len(encoded).to_bytes(_LENGTH_BYTES, "little"))


def apply(source: Path, drives: list[Drive]) -> None:
    with source.open("rb") as saved:
        saved.seek(-_LENGTH_BYTES, os.SEEK_END)
        index_bytes = int.from_bytes(saved.read(), "little")
        saved.seek(-_LENGTH_BYTES - index_bytes, os.SEEK_END)
        at = 0
        index = msgspec.json.decode(saved.read(index_bytes), type=dict[int, list[Range]])
        for number, ranges in index.items():
            with drives[number].file.open("r+b") as file:
                for offset, length in ranges:
                    _copy(saved.fileno(), at, length, file.fileno(), offset)
                    at += length


def _copy(source_fd: int, offset: int, length: int, target_fd: int, at: int) -> None:
    """The kernel makes a reflink of whole blocks, so that holes stay holes."""
    end = offset + length
    while copied := os.copy_file_range(source_fd, target_fd, end - offset, offset, at):
        offset, at = offset + copied, at + copied
