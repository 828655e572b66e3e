"""Builds base snapshots, keeps a bounded number, and restores clones from them."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import structlog

from sandlot_shared.errors import Cause, Failed
from sandlot_shared.files import reflink
from sandlot_shared.layers import DISK_FILE
from sandlot_shared.sizes import Size
from sandlot_shared.wire import Source
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.cgroups import Priority
from sandlot_worker.machines.base import Base, Manifest
from sandlot_worker.machines.lineage import Ancestry, Inheritance
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.records import MachineFiles
from sandlot_worker.machines.rehearsal import rehearse
from sandlot_worker.machines.starter import (
    RESTORE_TIMEOUT_S,
    Starter,
    again_if_stalled,
    patient_for,
    starting,
)

MAX_BASES = 4
# Clones fill the holes of a base's memory for good, so it can cost as much as a whole guest.
_MAX_UNASKED_MEMORY_MIB = 4096
_MAX_REMEMBERED_SIZES = 256
_FAILURES_OF_A_DAMAGED_BASE = 3
_BUILD_PATIENCE_S = 10
_POOL_PATIENCE_S = 4

log = structlog.get_logger()


class Bases:
    def __init__(self, starter: Starter) -> None:
        self._starter = starter
        self._folder = starter.layout.bases
        self._all = [base for base in map(Base.read, self._folder.iterdir()) if base]
        self._asked_for: set[Size] = set()
        self._booted_once: set[Size] = set()
        self._builds: dict[Size, asyncio.Task[Base]] = {}

    def find(self, size: Size) -> Base | None:
        return next((b for b in self._all if b.manifest.size == size and self._serves(b)), None)

    def digests(self) -> list[str]:
        return [base.digest for base in self._all]

    async def ensure(self, size: Size) -> Base:
        """A base that was asked for is never evicted by this process."""
        self._asked_for.add(size)
        base = self.find(size) or await asyncio.shield(self._build_once(size, Priority.URGENT))
        try:
            with base.counting(OSError):
                await base.load()
        except OSError as error:
            raise Failed(Cause.START_FAILED, f"cannot load the base snapshot: {error}") from error
        return base

    def note_boot(self, size: Size) -> None:
        """A size that is launched twice earns a base. They are built one at a time."""
        if size not in self._booted_once:
            if len(self._booted_once) >= _MAX_REMEMBERED_SIZES:
                self._booted_once.clear()
            self._booted_once.add(size)
        elif size.memory_mib <= _MAX_UNASKED_MEMORY_MIB and not (self._builds or self.find(size)):
            self._build_once(size, Priority.BACKGROUND)

    @asynccontextmanager
    async def clone(
        self, base: Base, source: Source, *, patience_s: float | None = None
    ) -> AsyncIterator[Machine]:
        """A running clone, for the block to finish. With `patience_s`, in the background."""
        base.last_used = time.time()
        priority = Priority.BACKGROUND if patience_s else Priority.NORMAL
        machine = self._starter.new(base.manifest.size, source, base.digest)
        with base.counting(Failed):
            async with starting(machine, RESTORE_TIMEOUT_S), patient_for(machine, patience_s or 0):
                state = await base.load()
                await self._starter.restore(
                    machine, state, base.disk, self._inheritance(base), priority=priority
                )
                yield machine
        base.failures_in_a_row = 0

    async def clone_for_pool(self, size: Size) -> Machine:
        """Reseeded, rehearsed and paused."""
        base = await self.ensure(size)
        async with self.clone(base, "warm_pool", patience_s=_POOL_PATIENCE_S) as machine:
            await machine.agent.prepare(None, reseed=True)
            await rehearse(machine)
            # Paused, it takes no CPU, and the claim has less to do.
            machine.parts.set_priority(Priority.NORMAL)
            machine.parts.cell.network.hold_egress()
        return machine

    async def evict(self, room_for: int = 0) -> None:
        """Remove bases that no longer serve, then the least recently used beyond the bound."""
        # Machines that have not been adopted yet rest on bases too.
        files = MachineFiles.all_in(self._starter.layout)
        records = [each.record() for each in files if each.id not in self._starter.machines]
        records += [machine.parts.record for machine in self._starter.machines.values()]
        in_use = {record.base_digest for record in records if record}
        evicted = []
        for base in sorted(self._all, key=lambda base: (self._serves(base), base.last_used)):
            surplus = len(self._all) + room_for > MAX_BASES
            wanted = base.manifest.size in self._asked_for or not surplus
            if base.digest not in in_use and not (wanted and self._serves(base)):
                self._all.remove(base)
                base.unload()
                # Moved first, so that a crash never leaves half a base under its digest.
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

    def _inheritance(self, base: Base) -> Inheritance:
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

    def _serves(self, base: Base) -> bool:
        current = base.manifest == self._manifest(base.manifest.size)
        return current and base.failures_in_a_row < _FAILURES_OF_A_DAMAGED_BASE

    def _build_once(self, size: Size, priority: Priority) -> asyncio.Task[Base]:
        def finished(build: asyncio.Task[Base]) -> None:
            del self._builds[size]
            if not build.cancelled() and (error := build.exception()):
                log.warning("no base snapshot was built", size=repr(size), why=str(error))

        if size not in self._builds:
            self._builds[size] = asyncio.create_task(self._build(size, priority))
            self._builds[size].add_done_callback(finished)
        return self._builds[size]

    async def _build(self, size: Size, priority: Priority) -> Base:
        await self.evict(room_for=1)
        if size not in self._asked_for and sum(map(self._serves, self._all)) >= MAX_BASES:
            raise Failed(Cause.NO_CAPACITY, f"all {MAX_BASES} base snapshots are in use")
        return await again_if_stalled(partial(self._boot_and_save, size, priority))

    async def _boot_and_save(self, size: Size, priority: Priority, timeout_s: float) -> Base:
        machine = self._starter.new(size, "boot")
        draft = self._starter.layout.drafts / machine.parts.files.id
        try:
            async with starting(machine, timeout_s), patient_for(machine, _BUILD_PATIENCE_S):
                await self._starter.boot(machine, priority=priority)
                await machine.agent.prepare(None, reseed=True)
                await rehearse(machine)
                await in_thread(draft.mkdir)
                await machine.vm.save(draft, None)
                await in_thread(reflink, machine.parts.files.disk, draft / DISK_FILE)
                base = await in_thread(
                    Base.publish,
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
