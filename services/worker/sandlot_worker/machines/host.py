"""The one door to this host's VMs."""

import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Self

import structlog

from sandlot_shared.errors import Failed
from sandlot_shared.settings import HostSettings
from sandlot_shared.sizes import Size
from sandlot_worker.architectures import host_architecture
from sandlot_worker.host.blocking import in_thread
from sandlot_worker.machines.adoption import adopt_machines
from sandlot_worker.machines.bases import Bases
from sandlot_worker.machines.capture import Capture
from sandlot_worker.machines.claiming import from_pool, hand_over
from sandlot_worker.machines.head_starts import HeadStarts
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.lineage import Ancestry, Inheritance
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.pool import Pool
from sandlot_worker.machines.restorer import Restorer
from sandlot_worker.machines.setup import set_up
from sandlot_worker.machines.shelf import ShelfKeeper
from sandlot_worker.machines.space import Space
from sandlot_worker.machines.starter import Starter, again_if_stalled, starting

# A program to look for, and the Debian package that brings it.
HOST_PACKAGES = {
    host_architecture().qemu_binary: host_architecture().qemu_package,
    "mkfs.btrfs": "btrfs-progs",
    "nft": "nftables",
    "losetup": "mount",
    "skopeo": "skopeo",
}

_Finish = Callable[[Machine], Awaitable[Machine]]

log = structlog.get_logger()


class Host:
    def __init__(
        self, starter: Starter, choice_reason: str, lock_fd: int, cache_gib: float
    ) -> None:
        self.vmm_name = starter.vmm.name
        self.vmm_version = starter.vmm.version
        self.accelerator = starter.vmm.accelerator
        self.most_cpus = starter.vmm.most_cpus
        self.choice_reason = choice_reason
        self.platform = starter.platform
        self.layout = starter.layout
        self.image = starter.image
        self.on_pool_change: Callable[[], None] = lambda: None
        self._starter = starter
        self._lock_fd: int | None = lock_fd
        self._bases = Bases(starter)
        self._pool = Pool(self._bases.clone_for_pool, lambda: self.on_pool_change(), starter.cpus)
        self._head_starts = HeadStarts(self._pool)
        self._space = Space(starter.layout)
        self._keeper = ShelfKeeper(starter.layout.shelf, self._space, cache_gib)
        self._restorer = Restorer(starter, self._keeper)

    @classmethod
    async def open(
        cls, settings: HostSettings, progress: Callable[[str], None] = lambda step: None
    ) -> Self:
        """Destroys nothing. `progress` may be called from another thread."""
        layout = Layout(settings)
        lock_fd = layout.lock()
        try:
            starter, choice_reason = await set_up(settings, layout, progress)
            return cls(starter, choice_reason, lock_fd, settings.snapshot_cache_gib)
        except BaseException:
            os.close(lock_fd)
            raise

    def have_guests_trust(self, root_certificate: str) -> None:
        self._starter.root_certificate = root_certificate

    async def adopt(self) -> list[Machine]:
        """An earlier worker's machines, dead ones too. Clears its other leftovers."""
        machines = await adopt_machines(self._starter)
        await self._bases.evict()
        await self._keeper.clear_abandoned_drafts()
        return machines

    def expect(self, sandbox_id: str) -> None:
        """A `launch` of the default size is likely to follow."""
        self._head_starts.give(sandbox_id)

    async def launch(self, sandbox_id: str, size: Size, instance: str = "") -> Machine:
        """A running, prepared machine. After `Failed` or a cancellation, nothing is left.

        `instance` tells apart the machines of one sandbox.
        """
        finish = partial(hand_over, sandbox_id=sandbox_id, instance=instance)
        return (
            await self._head_starts.claim(sandbox_id, size, instance)
            or await from_pool(self._pool.take(size), sandbox_id, instance)
            or await self._clone(size, finish)
            or await self._boot(size, finish)
        )

    async def capture(self, machine: Machine, layer_id: str, *, then_resume: bool) -> float:
        """Put the machine's state on the shelf, durably. Returns the milliseconds it was frozen.

        A layer that is already there is kept. After `Failed`, nothing is left of a new one.
        """
        capture = Capture(machine, layer_id, self._keeper, self._space)
        return await capture.run(then_resume)

    async def rebase(self, machine: Machine, layer_id: str) -> None:
        """Make a stored capture of the machine the parent of its next one."""
        async with machine.lineage_lock:
            try:
                with self._keeper.pinned(layer_id):
                    folder = self._keeper.shelf.folder(layer_id)
                    await in_thread(machine.parts.lineage.rebase, folder)
            except OSError as error:
                log.warning("a new parent was not noted on disk", layer=layer_id, why=str(error))

    async def restore(
        self,
        sandbox_id: str,
        layer_id: str,
        instance: str,
        *,
        memory: bool,
        new_identity: bool,
        boot_size: Size | None = None,
    ) -> Machine:
        """A running machine with a layer's state. Raises `LayerMissing` or `Failed`."""
        return await self._restorer.restore(
            sandbox_id,
            layer_id,
            instance,
            memory=memory,
            new_identity=new_identity,
            boot_size=boot_size,
        )

    async def boot_disk_of(self, dead: Machine, instance: str) -> Machine:
        """Boot a copy of an ended machine's disk. `dead` stays as it is."""
        return await self._restorer.boot_disk_of(dead, instance)

    async def start_for_build(
        self, size: Size, disk: Path | None, is_of_base: bool, inherited: Inheritance | None = None
    ) -> Machine:
        """A running machine that is nobody's yet. Without `disk` it is the base template's."""
        if disk is None and (clone := await self._clone(size)):
            return clone

        async def attempt(timeout_s: float) -> Machine:
            machine = self._starter.new(size, "boot")
            async with starting(machine, timeout_s):
                if disk is None or is_of_base:
                    await self._starter.boot(machine, disk)
                else:
                    orphan = Inheritance(Ancestry(kernel=self.platform.kernel), [])
                    await self._starter.boot_disk(machine, disk, inherited or orphan)
            return machine

        async with self._starter.boot_turns:
            return await again_if_stalled(attempt)

    async def boot_layer_for_build(self, size: Size, layer_id: str) -> Machine:
        with self._restorer.disk_of(layer_id) as (disk, inherited):
            return await self.start_for_build(size, disk, False, inherited)

    def layers(self) -> list[str]:
        """Tenants' layers on the shelf."""
        return self._keeper.tenants_layers()

    def public_layers(self) -> list[str]:
        """Those that this host holds, or that a machine or a layer here may name as an ancestor."""
        held = {self._starter.image.digest, *self._bases.digests(), *self._keeper.public_layers()}
        for machine in self._starter.machines.values():
            held.update(machine.parts.lineage.ancestry.public)
        return sorted(held)

    async def tidy_shelf(self, discard: list[str]) -> None:
        """Remove these layers, then stored ones beyond the cache's bounds."""
        await self._keeper.tidy(discard)

    async def prepare_base(self, size: Size) -> None:
        await self._bases.ensure(size)

    def has_base(self, size: Size) -> bool:
        return self._bases.find(size) is not None

    def set_pool(self, size: Size, count: int) -> None:
        self._pool.set_targets({size: count})

    def set_template_pools(self, wanted: Mapping[str, int], room: int) -> None:
        self._restorer.set_pools(wanted, room)

    @property
    def pool_ready(self) -> int:
        return len(self._pool)

    async def close(self) -> None:
        """Sandboxes' VMs carry on. End or cancel every other call first."""
        if self._lock_fd is None:
            return
        lock_fd, self._lock_fd = self._lock_fd, None
        try:
            self._head_starts.give_up_all()
            await self._pool.close()
            await self._bases.close()
            await self._restorer.close()
            for machine in list(self._starter.machines.values()):
                await machine.detach()
        finally:
            os.close(lock_fd)

    async def _clone(self, size: Size, finish: _Finish | None = None) -> Machine | None:
        if not self.has_base(size):
            return None
        async with self._starter.restore_turns:
            if (base := self._bases.find(size)) is None:
                return None
            try:
                async with self._bases.clone(base, "base_snapshot") as machine:
                    return await finish(machine) if finish else machine
            except Failed as failure:
                log.warning("a restore failed", base=base.digest, why=failure.message)
                return None

    async def _boot(self, size: Size, finish: _Finish) -> Machine:
        async def attempt(timeout_s: float) -> Machine:
            machine = self._starter.new(size, "boot")
            async with starting(machine, timeout_s):
                await self._starter.boot(machine)
                return await finish(machine)

        self._bases.note_boot(size)
        had_base = self.has_base(size)
        async with self._starter.boot_turns:
            # In a burst, the base is built while most launches still wait for their turn.
            if not had_base and (restored := await self._clone(size, finish)):
                return restored
            return await again_if_stalled(attempt)
