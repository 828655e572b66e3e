"""Base snapshots: freshly booted guests of the `base` template, saved once per size.

Restoring a clone of one is much faster than a boot, and clones share its memory.
"""

import asyncio
import hashlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import structlog
from msgspec import Struct

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import (
    DESCRIPTION_FILE,
    DEVICE_STATE_FILE,
    DISK_FILE,
    MEMORY_FILE,
    Description,
    Platform,
    Range,
)
from sandlot_shared.protocol.wire import Source
from sandlot_shared.runtime.files import data_chunks, publish_folder, reflink
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.cgroups import Priority
from sandlot_worker.microvm.host.extents import changed_ranges
from sandlot_worker.microvm.host.files import load_sealed
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.pool.warmup import REFILL_BACKGROUND_S, prepare_for_pool, warm_up
from sandlot_worker.microvm.records import MachineFiles
from sandlot_worker.microvm.starter import (
    RESTORE_TIMEOUT_S,
    Starter,
    normal_priority_after,
    retry_if_stalled,
    starting,
)
from sandlot_worker.microvm.vmm.interface import SavedState

_MANIFEST_FILE = "manifest.json"
_PIECE_BYTES = 1024 * 1024
MAX_BASES = 4
# Larger sizes get no base snapshot unless one is asked for. Clones fill the holes in its memory for
# good, so it can cost as much as a whole guest.
_MAX_AUTOMATIC_MEMORY_MIB = 4096
_MAX_REMEMBERED_SIZES = 256
_FAILURES_OF_A_DAMAGED_BASE = 3
_BUILD_PRIORITY_S = 10

log = structlog.get_logger()


class Manifest(Struct, frozen=True, kw_only=True):
    """What a base snapshot was built for. It is usable only while all of this is unchanged."""

    format: int = 1
    image_digest: str
    boot_fingerprint: str
    size: Size


class BaseSnapshot:
    """A booted guest's memory, device state and disk. They never change."""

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
        """Names the draft by its digest and moves it into place as a public layer. Blocking."""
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
    def counting_failures(self, failure: type[Exception]) -> Iterator[None]:
        """Counts the block's failure. Concurrent ones count once, as they may share a cause."""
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
        """Closes the shared memory. Running clones keep it, and later ones get a new copy."""
        if self._memory_fd is not None:
            os.close(self._memory_fd)
            self._memory_fd = None

    def _load(self) -> None:
        self._memory_fd = load_sealed(self.folder / MEMORY_FILE, "base-memory")


def _digest(draft: Path, changed_disk: list[Range]) -> str:
    """Hashes only the disk's changed ranges. The image's digest in the manifest covers the rest."""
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


class BaseSnapshots:
    """Builds base snapshots, keeps a bounded number of them, and restores clones."""

    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._folder = starter.layout.bases
        self._all = [base for base in map(BaseSnapshot.read, self._folder.iterdir()) if base]
        self._pinned_sizes: set[Size] = set()
        self._booted_once: set[Size] = set()
        self._builds: dict[Size, asyncio.Task[BaseSnapshot]] = {}

    def find(self, size: Size) -> BaseSnapshot | None:
        return next((b for b in self._all if b.manifest.size == size and self._is_usable(b)), None)

    def digests(self) -> list[str]:
        return [base.digest for base in self._all]

    async def ensure(self, size: Size) -> BaseSnapshot:
        """Returns the loaded base snapshot, building it if needed. It is then never evicted."""
        self._pinned_sizes.add(size)
        base = self.find(size) or await asyncio.shield(self._build_once(size, Priority.URGENT))
        try:
            with base.counting_failures(OSError):
                await base.load()
        except OSError as error:
            raise Failed(Cause.START_FAILED, f"cannot load the base snapshot: {error}") from error
        return base

    def count_boot(self, size: Size) -> None:
        """At a size's second boot, builds its base snapshot in the background, one at a time."""
        if size not in self._booted_once:
            if len(self._booted_once) >= _MAX_REMEMBERED_SIZES:
                self._booted_once.clear()
            self._booted_once.add(size)
        elif size.memory_mib <= _MAX_AUTOMATIC_MEMORY_MIB and not (self._builds or self.find(size)):
            self._build_once(size, Priority.BACKGROUND)

    @asynccontextmanager
    async def clone(
        self, base: BaseSnapshot, source: Source, *, background_s: float | None = None
    ) -> AsyncIterator[Machine]:
        """Yields a running clone, which is destroyed if the block fails.

        With `background_s`, the clone runs at background priority for up to that long.
        """
        base.last_used = time.time()
        priority = Priority.BACKGROUND if background_s else Priority.NORMAL
        machine = self._starter.new(base.manifest.size, source, base.digest)
        with base.counting_failures(Failed):
            async with (
                starting(machine, RESTORE_TIMEOUT_S),
                normal_priority_after(machine, background_s or 0),
            ):
                state = await base.load()
                await self._starter.restore(
                    machine, state, base.disk, self._inheritance(base), priority=priority
                )
                yield machine
        base.failures_in_a_row = 0

    async def clone_for_pool(self, size: Size) -> Machine:
        base = await self.ensure(size)
        async with self.clone(base, "warm_pool", background_s=REFILL_BACKGROUND_S) as machine:
            await prepare_for_pool(machine)
        return machine

    async def evict(self, room_for: int = 0) -> None:
        """Removes outdated and damaged base snapshots, then the least recently used over the limit.

        `room_for` lowers the limit. Those in use always stay, and so do usable ones that `ensure`
        asked for.
        """
        # Machines that are not adopted yet may be using a base snapshot too.
        files = MachineFiles.all_in(self._starter.layout)
        records = [each.record() for each in files if each.id not in self._starter.machines]
        records += [machine.resources.record for machine in self._starter.machines.values()]
        in_use = {record.base_digest for record in records if record}
        evicted = []
        for base in sorted(self._all, key=lambda base: (self._is_usable(base), base.last_used)):
            surplus = len(self._all) + room_for > MAX_BASES
            wanted = base.manifest.size in self._pinned_sizes or not surplus
            if base.digest not in in_use and not (wanted and self._is_usable(base)):
                self._all.remove(base)
                base.unload()
                # Move it before deleting it, so that a crash never leaves half of it under its
                # digest.
                evicted.append(base.folder.rename(self._starter.layout.drafts / base.digest))
        for folder in evicted:
            await in_thread(shutil.rmtree, folder, ignore_errors=True)

    async def close(self) -> None:
        builds = list(self._builds.values())
        for build in builds:
            build.cancel()
        await asyncio.gather(*builds, return_exceptions=True)
        for base in self._all:
            base.unload()

    def _inheritance(self, base: BaseSnapshot) -> Inheritance:
        image_digest = base.manifest.image_digest
        ancestry = Ancestry(
            parent=base.digest,
            public=(base.digest, image_digest),
            memory_basis=base.digest,
            kernel=self._starter.platform.kernel,
        )
        return Inheritance(ancestry, [base.folder, self._starter.layout.images / image_digest])

    def _manifest(self, size: Size) -> Manifest:
        starter = self._starter
        return Manifest(
            image_digest=starter.image.digest,
            boot_fingerprint=starter.vmm.boot_fingerprint,
            size=size,
        )

    def _is_usable(self, base: BaseSnapshot) -> bool:
        current = base.manifest == self._manifest(base.manifest.size)
        return current and base.failures_in_a_row < _FAILURES_OF_A_DAMAGED_BASE

    def _build_once(self, size: Size, priority: Priority) -> asyncio.Task[BaseSnapshot]:
        def finished(build: asyncio.Task[BaseSnapshot]) -> None:
            del self._builds[size]
            if not build.cancelled() and (error := build.exception()):
                log.warning("no base snapshot was built", size=repr(size), why=str(error))

        if size not in self._builds:
            self._builds[size] = asyncio.create_task(self._build(size, priority))
            self._builds[size].add_done_callback(finished)
        return self._builds[size]

    async def _build(self, size: Size, priority: Priority) -> BaseSnapshot:
        await self.evict(room_for=1)
        if size not in self._pinned_sizes and sum(map(self._is_usable, self._all)) >= MAX_BASES:
            raise Failed(Cause.NO_CAPACITY, f"all {MAX_BASES} base snapshots are in use")
        return await retry_if_stalled(partial(self._boot_and_save, size, priority))

    async def _boot_and_save(
        self, size: Size, priority: Priority, timeout_s: float
    ) -> BaseSnapshot:
        machine = self._starter.new(size, "boot")
        draft = self._starter.layout.drafts / machine.resources.files.id
        try:
            async with (
                starting(machine, timeout_s),
                normal_priority_after(machine, _BUILD_PRIORITY_S),
            ):
                await self._starter.boot(machine, priority=priority)
                await machine.agent.prepare("sandlot")
                await warm_up(machine)
                await in_thread(draft.mkdir)
                await machine.save(draft, None)
                await in_thread(reflink, machine.resources.files.disk, draft / DISK_FILE)
                base = await in_thread(
                    BaseSnapshot.publish,
                    draft,
                    self._manifest(size),
                    self._starter.platform,
                    self._starter.image.rootfs,
                    self._folder,
                )
            self._all.append(base)
            await machine.destroy()
        finally:
            await in_thread(shutil.rmtree, draft, ignore_errors=True)
        log.info("built a base snapshot", size=repr(size), digest=base.digest)
        return base
