"""A VM's spare drive, and how a volume gets into it.

The VMM has the drive's file open from its start, and sees no other file in its jail. So the file is
never replaced: a volume is reflinked into it, and the VMM is then told its new size.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from sandlot_guest.protocol import VOLUME_BLOCK, VOLUME_OWNER
from sandlot_shared.protocol.messages import VolumeOrder
from sandlot_shared.protocol.wire import MIN_VOLUME_MIB
from sandlot_shared.runtime.files import share_extents
from sandlot_worker.microvm.guest_image.rootfs import EXT4_FEATURES
from sandlot_worker.microvm.host.filesystem import check_writeback
from sandlot_worker.microvm.host.programs import run_program
from sandlot_worker.microvm.layers.lineage import Inheritance, Lineage

_MIB = 1024**2
# A volume that grows gets as many inodes for each further 128 MiB as it has in its first.
_MIN_INODES = 8192


@dataclass(frozen=True)
class VolumeSource:
    """What a drive begins with. Without a `disk`, that is an empty file system."""

    volume: VolumeOrder
    disk: Path | None
    inheritance: Inheritance


class Drive:
    """Its lineage names the version that it began with, or that it was last committed as."""

    def __init__(self, name: str, file: Path, parents: Path) -> None:
        self.name = name
        self.file = file
        self.lineage = Lineage(parents)
        self._fd: int | None = None

    @property
    def size_bytes(self) -> int:
        """Zero while it has no volume."""
        return self.file.stat().st_size if self.file.exists() else 0

    def fill(self, source: VolumeSource) -> None:
        """Does nothing if it has been filled, since its guest may have mounted it. Blocking."""
        if self.lineage.has_begun:
            return
        # A reader's drive is as small as it can be: root can write to it, and no room is reserved.
        size_bytes = (MIN_VOLUME_MIB if source.volume.read_only else source.volume.size_mib) * _MIB
        with self.file.open("r+b") as file:
            file.truncate(0)
            if source.disk:
                with source.disk.open("rb") as disk:
                    share_extents(disk.fileno(), file.fileno())
            if self.size_bytes < size_bytes:
                file.truncate(size_bytes)
        if source.disk is None:
            self._format()
        self.watch()
        shutil.rmtree(self.lineage.folder, ignore_errors=True)
        self.lineage.begin(source.inheritance)

    def load(self) -> None:
        """At adoption. A power cut may have lost the lineage, but not synced writes. Blocking."""
        if self.size_bytes:
            self.lineage.folder.mkdir(exist_ok=True)
            self.lineage.load()

    def watch(self) -> None:
        if self._fd is None and self.size_bytes:
            self._fd = os.open(self.file, os.O_RDONLY)

    def check_writeback(self) -> None:
        if self._fd is not None:
            check_writeback(self._fd)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _format(self) -> None:
        """The file is new and no guest has used it, so these programs read no tenant's bytes."""
        owner = f"root_owner={VOLUME_OWNER}:{VOLUME_OWNER}"
        # Package caches have small files, so there are twice the usual number of inodes.
        inodes = str(max(self.size_bytes // 8192, _MIN_INODES))
        run_program(
            *("mkfs.ext4", "-q", "-F", "-b", str(VOLUME_BLOCK), "-I", "256", "-N", inodes),
            *("-m", "0", "-O", EXT4_FEATURES),
            *("-E", f"lazy_itable_init=1,lazy_journal_init=1,{owner}", str(self.file)),
        )
        # `git clone` and `initdb` want an empty folder.
        run_program("debugfs", "-w", "-R", "rmdir lost+found", self.file)
