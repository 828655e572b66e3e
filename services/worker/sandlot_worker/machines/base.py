"""One base snapshot: a booted guest's memory, device state and disk, which never change."""

import asyncio
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from sandlot_shared.files import data_chunks, publish_folder
from sandlot_shared.layers import (
    DESCRIPTION_FILE,
    DEVICE_STATE_FILE,
    DISK_FILE,
    MEMORY_FILE,
    Description,
    Platform,
    Range,
)
from sandlot_shared.sizes import Size
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.extents import changed_ranges
from sandlot_worker.host.files import load_sealed
from sandlot_worker.vmm.interface import SavedState

_MANIFEST_FILE = "manifest.json"
_PIECE_BYTES = 1024 * 1024


class Manifest(Struct, frozen=True, kw_only=True):
    """All that must be equal for a base to serve."""

    format: int = 1
    image_digest: str
    boot_fingerprint: str
    size: Size


class Base:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.digest = folder.name
        self.disk = folder / DISK_FILE
        self.last_used = folder.stat().st_mtime
        self.failures_in_a_row = 0
        self._memory_fd: int | None = None
        self._loading = asyncio.Lock()

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            manifest = msgspec.json.decode((folder / _MANIFEST_FILE).read_bytes(), type=Manifest)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return cls(folder, manifest)

    @classmethod
    def publish(
        cls, draft: Path, manifest: Manifest, platform: Platform, image_disk: Path, bases: Path
    ) -> Self:
        """Blocks. The folder is also the base's public layer."""
        (draft / _MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))
        changed_disk = changed_ranges(draft / DISK_FILE, image_disk)
        description = Description(
            id=_digest(draft, changed_disk),
            public=True,
            parent=manifest.image_digest,
            parent_is_public=True,
            changed={DISK_FILE: changed_disk},
            size=manifest.size,
            platform=platform,
        )
        (draft / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
        publish_folder(draft, bases / description.id)
        return cls(bases / description.id, manifest)

    @contextmanager
    def counting(self, failure: type[Exception]) -> Iterator[None]:
        """Blocks that fail side by side count once: one fault of the host may fail them all."""
        before = self.failures_in_a_row
        try:
            yield
        except failure:
            if self.failures_in_a_row == before:
                self.failures_in_a_row += 1
            raise

    async def load(self) -> SavedState:
        async with self._loading:
            if self._memory_fd is None:
                await in_thread(self._load)
        assert self._memory_fd is not None
        return SavedState(self.folder, self._memory_fd)

    def unload(self) -> None:
        """Clones that run keep the memory alive, but later ones will not share it with them."""
        if self._memory_fd is not None:
            os.close(self._memory_fd)
            self._memory_fd = None

    def _load(self) -> None:
        self._memory_fd = load_sealed(self.folder / MEMORY_FILE, "base-memory")


def _digest(draft: Path, changed_disk: list[Range]) -> str:
    """The manifest names the image, which stands for the rest of the disk."""
    digest = hashlib.sha256()

    def add(name: str, offset: int, data: bytes) -> None:
        digest.update(f"{name} {offset} {len(data)}\n".encode())
        digest.update(data)

    for name in (_MANIFEST_FILE, DEVICE_STATE_FILE, MEMORY_FILE):
        with (draft / name).open("rb") as file:
            for offset, data in data_chunks(file.fileno()):
                add(name, offset, data)
    with (draft / DISK_FILE).open("rb") as disk:
        for start, length in changed_disk:
            for offset in range(start, start + length, _PIECE_BYTES):
                wanted = min(_PIECE_BYTES, start + length - offset)
                add(DISK_FILE, offset, os.pread(disk.fileno(), wanted, offset))
    return digest.hexdigest()
