"""Base snapshots: freshly booted guests of a built-in template, saved once per size.

Restoring a clone of one is much faster than a boot, and clones share its memory.
"""

import asyncio
import hashlib
import os
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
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
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE, Source
from sandlot_shared.runtime.files import data_chunks, publish_folder, reflink
from sandlot_worker.agent import interpreter
from sandlot_worker.microvm import boot_script
from sandlot_worker.microvm.guest_image.tools import Progress
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.cgroups import Priority
from sandlot_worker.microvm.host.extents import changed_ranges
from sandlot_worker.microvm.host.files import load_sealed
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.layers.trimming import find_unused, trim
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.pool.sizing import BuiltIn
from sandlot_worker.microvm.pool.warmup import REFILL_BACKGROUND_S, prepare_for_pool, warm_up
from sandlot_worker.microvm.records import MachineFiles
from sandlot_worker.microvm.root_disks import RootDisk, RootDisks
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
# For each template.
MAX_BASES = 4
# Larger sizes get no base snapshot unless one is asked for. Clones fill the holes in its memory for
# good, so it can cost as much as a whole guest.
_MAX_AUTOMATIC_MEMORY_MIB = 4096
_MAX_REMEMBERED_SIZES = 256
_FAILURES_OF_A_DAMAGED_BASE = 3
_BUILD_PRIORITY_S = 10
_SAVE_TIMEOUT_S = 300

log = structlog.get_logger()


class Manifest(Struct, frozen=True, kw_only=True):
    """What a base snapshot was built for. It is usable only while all of this is unchanged."""

    format: int = 1
    image_digest: str
    boot_fingerprint: str
    size: Size
    template: str = DEFAULT_TEMPLATE
    root_layer_id: str = ""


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
        cls, draft: Path, manifest: Manifest, platform: Platform, root_disk: Path, bases: Path
    ) -> Self:
        """Names the draft by its digest and moves it into place as a public layer. Blocking."""
        (draft / _MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))
        changed_disk = changed_ranges(draft / DISK_FILE, root_disk)
        description = Description(
            id=_digest(draft, changed_disk),
            public=True,
            parent=manifest.root_layer_id,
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
    """Hashes only the disk's changed ranges. The manifest's root layer id covers the rest."""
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

    def __init__(self, starter: Starter, root_disks: RootDisks) -> None:
        self._starter = starter
        self._root_disks = root_disks
        self._folder = starter.layout.bases
        self._all = [base for base in map(BaseSnapshot.read, self._folder.iterdir()) if base]
        self._pinned: set[Manifest] = set()
        self._booted_once: set[Size] = set()
        self._builds: dict[Manifest, asyncio.Task[BaseSnapshot]] = {}

    def find(self, template: str, size: Size) -> BaseSnapshot | None:
        return next((base for base in self._usable(template) if base.manifest.size == size), None)

    def digests(self) -> list[str]:
        return [base.digest for base in self._all]

    async def ensure(self, size: Size) -> BaseSnapshot:
        """Returns `base`'s loaded snapshot, building it if needed. It is then never evicted."""
        root = await self._root_disks.ensure(DEFAULT_TEMPLATE, log.info)
        self._pinned.add(self._manifest(root, size))
        base = self.find(root.template, size) or await asyncio.shield(
            self._build_once(root, size, Priority.URGENT)
        )
        try:
            with base.counting_failures(OSError):
                await base.load()
        except OSError as error:
            raise Failed(Cause.START_FAILED, f"cannot load the base snapshot: {error}") from error
        return base

    def count_boot(self, root: RootDisk, size: Size) -> None:
        """At a size's second boot, builds its base snapshot in the background, one at a time."""
        if size not in self._booted_once:
            if len(self._booted_once) >= _MAX_REMEMBERED_SIZES:
                self._booted_once.clear()
            self._booted_once.add(size)
        elif self._may_build(root, size):
            self._build_once(root, size, Priority.BACKGROUND)

    async def build_at_first_use(self, root: RootDisk, size: Size, progress: Progress) -> None:
        """For a template whose start costs far more than saving it. If this fails, it can boot."""
        if self._manifest(root, size) in self._builds or self._may_build(root, size):
            progress(f"Starting {root.template} in this size for the first time on this worker")
            with suppress(Failed):
                await asyncio.shield(self._build_once(root, size, Priority.NORMAL))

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
        return await self._clone_for_pool(await self.ensure(size))

    async def clone_built_in_for_pool(self, kind: BuiltIn) -> Machine:
        """Builds no base snapshot, and keeps none from eviction for longer than the clone lives."""
        if (base := self.find(kind.template, kind.size)) is None:
            raise Failed(Cause.START_FAILED, "its base snapshot is gone")
        return await self._clone_for_pool(base)

    async def evict(self, room_for: int = 0, template: str | None = None) -> None:
        """Removes outdated and damaged base snapshots, then the least recently used over the limit.

        `room_for` lowers the limit, for `template` or else for all. Those in use always stay, and
        so do usable ones that `ensure` asked for.
        """
        # Machines that are not adopted yet may be using a base snapshot too.
        files = MachineFiles.all_in(self._starter.layout)
        records = [each.record() for each in files if each.id not in self._starter.machines]
        records += [machine.resources.record for machine in self._starter.machines.values()]
        in_use = {record.base_digest for record in records if record}
        evicted = []
        for base in sorted(self._all, key=lambda base: (self._is_usable(base), base.last_used)):
            siblings = sum(each.manifest.template == base.manifest.template for each in self._all)
            is_asked = template in (None, base.manifest.template)
            wanted = base.manifest in self._pinned or siblings + room_for * is_asked <= MAX_BASES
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

    async def _clone_for_pool(self, base: BaseSnapshot) -> Machine:
        async with self.clone(base, "warm_pool", background_s=REFILL_BACKGROUND_S) as machine:
            await prepare_for_pool(machine)
        return machine

    def _inheritance(self, base: BaseSnapshot) -> Inheritance:
        root_layer_id = base.manifest.root_layer_id
        ancestry = Ancestry(
            parent=base.digest,
            public=(base.digest, root_layer_id),
            memory_basis=base.digest,
            kernel=self._starter.platform.kernel,
        )
        return Inheritance(ancestry, [base.folder, self._starter.layout.images / root_layer_id])

    def _manifest(self, root: RootDisk, size: Size) -> Manifest:
        return Manifest(
            image_digest=self._starter.image.digest,
            boot_fingerprint=self._starter.vmm.boot_fingerprint,
            size=size,
            template=root.template,
            root_layer_id=root.layer_id,
        )

    def _is_usable(self, base: BaseSnapshot) -> bool:
        root = self._root_disks.find(base.manifest.template)
        is_current = root is not None and base.manifest == self._manifest(root, base.manifest.size)
        return is_current and base.failures_in_a_row < _FAILURES_OF_A_DAMAGED_BASE

    def _usable(self, template: str) -> Iterator[BaseSnapshot]:
        return (b for b in self._all if b.manifest.template == template and self._is_usable(b))

    def _may_build(self, root: RootDisk, size: Size) -> bool:
        """Whether to build one that nobody asked for. A template has one such build at a time."""
        is_busy = any(each.template == root.template for each in self._builds)
        is_small = size.memory_mib <= _MAX_AUTOMATIC_MEMORY_MIB
        return is_small and not (is_busy or self.find(root.template, size))

    def _build_once(
        self, root: RootDisk, size: Size, priority: Priority
    ) -> asyncio.Task[BaseSnapshot]:
        manifest = self._manifest(root, size)

        def finished(build: asyncio.Task[BaseSnapshot]) -> None:
            del self._builds[manifest]
            if not build.cancelled() and (error := build.exception()):
                log.warning("no base snapshot was built", manifest=repr(manifest), why=str(error))

        if manifest not in self._builds:
            self._builds[manifest] = asyncio.create_task(self._build(root, manifest, priority))
            self._builds[manifest].add_done_callback(finished)
        return self._builds[manifest]

    async def _build(self, root: RootDisk, manifest: Manifest, priority: Priority) -> BaseSnapshot:
        await self.evict(1, root.template)
        if manifest not in self._pinned and len(list(self._usable(root.template))) >= MAX_BASES:
            raise Failed(Cause.NO_CAPACITY, f"all {MAX_BASES} base snapshots are in use")
        return await retry_if_stalled(partial(self._boot_and_save, root, manifest, priority))

    async def _boot_and_save(
        self, root: RootDisk, manifest: Manifest, priority: Priority, timeout_s: float
    ) -> BaseSnapshot:
        starter = self._starter
        machine = starter.new(manifest.size, "boot")
        draft = starter.layout.drafts / machine.resources.files.id
        try:
            async with normal_priority_after(machine, _BUILD_PRIORITY_S):
                async with starting(machine, timeout_s):
                    await starter.boot_disk(machine, root.path, root.inheritance, priority=priority)
                await boot_script.run_on_built_in(machine, root.template)
                if root.template == interpreter.TEMPLATE:
                    await interpreter.warm_up(machine.agent)
                async with starting(machine, _SAVE_TIMEOUT_S):
                    await machine.agent.prepare("sandlot")
                    await in_thread(draft.mkdir)
                    unused = await find_unused(machine, draft)
                    await warm_up(machine)
                    saved = await machine.save(draft, None)
                    await in_thread(reflink, machine.resources.files.disk, draft / DISK_FILE)
                    await in_thread(trim, draft, unused, saved)
                    base = await in_thread(
                        BaseSnapshot.publish,
                        *(draft, manifest, starter.platform, root.path, self._folder),
                    )
            self._all.append(base)
            await machine.destroy()
        finally:
            await in_thread(shutil.rmtree, draft, ignore_errors=True)
        log.info("built a base snapshot", manifest=repr(manifest), digest=base.digest)
        return base
