"""`VmHost`, the interface through which the rest of the worker starts and saves VMs."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Self

import structlog

from sandlot_shared.domain.errors import Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.adoption import adopt_machines
from sandlot_worker.microvm.architectures import host_architecture
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.layers.bases import MAX_BASES, BaseSnapshots
from sandlot_worker.microvm.layers.cache import LayerCacheManager
from sandlot_worker.microvm.layers.capture import CaptureJob
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.pool.claim import claim_pooled, claim_running
from sandlot_worker.microvm.pool.pool import Pool
from sandlot_worker.microvm.pressure import PressureMonitor
from sandlot_worker.microvm.release import unmount_if_read_only
from sandlot_worker.microvm.restorer import Restorer
from sandlot_worker.microvm.setup import set_up
from sandlot_worker.microvm.space import DiskSpace
from sandlot_worker.microvm.starter import Starter, retry_if_stalled, starting

# The programs that VMs need, each with the Debian package that provides it.
HOST_PACKAGES = {
    host_architecture().qemu_binary: host_architecture().qemu_package,
    "mkfs.btrfs": "btrfs-progs",
    "nft": "nftables",
    "losetup": "mount",
    "skopeo": "skopeo",
}

_Finish = Callable[[Machine], Awaitable[Machine]]

log = structlog.get_logger()


class VmHost:
    """Owns the data folder's VMs, base snapshots, warm pools and layer cache."""

    def __init__(
        self, starter: Starter, choice_reason: str, lock_fd: int, cache_gib: float
    ) -> None:
        self.vmm_name = starter.vmm.name
        self.vmm_version = starter.vmm.version
        self.accelerator = starter.vmm.accelerator
        self.max_cpus = starter.vmm.max_cpus
        self.choice_reason = choice_reason
        self.platform = starter.platform
        self.former_compatibilities = starter.vmm.former_compatibilities
        self.layout = starter.layout
        self.image = starter.image
        # Set whenever `pool_ready` changes. Whoever waits for it clears it.
        self.pool_changed = asyncio.Event()
        self._starter = starter
        self._lock_fd: int | None = lock_fd
        self._bases = BaseSnapshots(starter)
        self._pool = Pool(self._bases.clone_for_pool, self.pool_changed.set, starter.cpus)
        self.space = DiskSpace(starter.layout)
        self.monitor = PressureMonitor(starter, self.space)
        self._cache_manager = LayerCacheManager(starter.layout.layer_cache, self.space, cache_gib)
        self._restorer = Restorer(starter, self._cache_manager)

    @classmethod
    async def open(
        cls, settings: HostSettings, progress: Callable[[str], None] = lambda step: None
    ) -> Self:
        """Locks the data folder, mounts its volume and chooses a VMM. Running VMs are left alone.

        `progress` may be called from another thread.
        """
        layout = Layout(settings)
        lock_fd = layout.lock()
        try:
            await in_thread(unmount_if_read_only, layout)
            starter, choice_reason = await set_up(settings, layout, progress)
            return cls(starter, choice_reason, lock_fd, settings.snapshot_cache_gib)
        except BaseException:
            os.close(lock_fd)
            raise

    def set_root_certificate(self, root_certificate: str) -> None:
        self._starter.root_certificate = root_certificate

    async def adopt(self) -> list[Machine]:
        """Returns the previous worker's claimed machines, also ended ones. Clears away the rest."""
        machines = await adopt_machines(self._starter)
        await self._bases.evict()
        await self._cache_manager.clear_abandoned_drafts()
        return machines

    async def launch(self, sandbox_id: str, size: Size, instance: str = "") -> Machine:
        """Starts a sandbox from `base`: from the warm pool, a base snapshot or a boot.

        The machine is running and claimed. After `Failed` or a cancellation, nothing is left of it.
        `instance` tells apart the machines of one sandbox.
        """
        finish = partial(claim_running, sandbox_id=sandbox_id, instance=instance)
        return (
            await claim_pooled(self._pool.take(size), sandbox_id, instance)
            or await self._clone(size, finish)
            or await self._boot(size, finish)
        )

    async def capture(
        self,
        machine: Machine,
        layer_id: str,
        *,
        then_resume: bool,
        on_resumed: Callable[[], None] | None = None,
    ) -> float:
        """Saves the machine's state as a durable layer. Returns the milliseconds it was paused.

        If the layer exists already, it is kept. After `Failed`, nothing is left of a new one.
        `on_resumed` is called once the guest runs again, which is before the layer is written out.
        """
        capture = CaptureJob(machine, layer_id, self._cache_manager, self.space, on_resumed)
        return await capture.run(then_resume)

    async def rebase(self, machine: Machine, layer_id: str) -> None:
        """Make a stored capture of the machine the parent of its next one."""
        async with machine.lineage_lock:
            try:
                with self._cache_manager.pinned(layer_id):
                    folder = self._cache_manager.layer_cache.folder(layer_id)
                    await in_thread(machine.resources.lineage.rebase, folder)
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
        """Starts a machine from a layer or its disk alone. Raises `LayerMissing` or `Failed`."""
        return await self._restorer.restore(
            sandbox_id,
            layer_id,
            instance,
            memory=memory,
            new_identity=new_identity,
            boot_size=boot_size,
        )

    async def boot_disk_of(self, dead: Machine, instance: str) -> Machine:
        """Boots a copy of an ended machine's disk, and leaves `dead` as it is."""
        return await self._restorer.boot_disk_of(dead, instance)

    async def start_for_build(
        self, size: Size, disk: Path | None, is_of_base: bool, inherited: Inheritance | None = None
    ) -> Machine:
        """Starts an unclaimed machine on `disk`, or without one on the `base` template's.

        `is_of_base` says that `disk` derives from the guest image, which can then be its parent
        layer.
        """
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

        async with self._starter.boot_semaphore:
            return await retry_if_stalled(attempt)

    async def boot_layer_for_build(self, size: Size, layer_id: str) -> Machine:
        with self._restorer.disk_of(layer_id) as (disk, inherited):
            return await self.start_for_build(size, disk, False, inherited)

    def layers(self) -> list[str]:
        """The ids of the tenants' layers in the layer cache."""
        return self._cache_manager.tenant_layers()

    def public_layers(self) -> list[str]:
        """The public layers that this host has, or that a machine or a layer here descends from."""
        held = {
            self._starter.image.digest,
            *self._bases.digests(),
            *self._cache_manager.public_layers(),
        }
        for machine in self._starter.machines.values():
            held.update(machine.resources.lineage.ancestry.public)
        return sorted(held)

    async def evict_layers(self, discard: list[str]) -> None:
        """Removes the layers in `discard`, then stored layers beyond the cache's limits."""
        if not self.space.is_read_only:
            await self._cache_manager.evict(discard)

    async def make_room(self, evict_build_steps: Callable[[], None]) -> None:
        """Evicts caches while disk or memory is low, starting with the cheapest to refill."""
        if self.space.is_read_only:
            return
        if self.space.gauge().is_low:
            await self._cache_manager.evict([])
            await in_thread(self.space.trim)
        if self.space.gauge().is_low:
            evict_build_steps()
        if self._is_low():
            await self._bases.evict(room_for=MAX_BASES)

    async def prepare_base(self, size: Size) -> None:
        await self._bases.ensure(size)

    def has_base(self, size: Size) -> bool:
        return self._bases.find(size) is not None

    def set_pool(self, size: Size, count: int) -> None:
        self._pool.set_targets({size: count})

    def set_template_pools(self, wanted: Mapping[str, int], room: int) -> None:
        self._restorer.set_pools(wanted, room)

    def pooled_layers(self) -> list[str]:
        """The layers of the templates that have a clone ready."""
        return self._restorer.pooled_layers()

    @property
    def pool_ready(self) -> int:
        return len(self._pool)

    async def close(self) -> None:
        """Destroys the pools and leaves sandboxes' VMs running. End all other calls first."""
        if self._lock_fd is None:
            return
        lock_fd, self._lock_fd = self._lock_fd, None
        try:
            await self._pool.close()
            await self._bases.close()
            await self._restorer.close()
            for machine in list(self._starter.machines.values()):
                await machine.detach()
        finally:
            os.close(lock_fd)

    def _is_low(self) -> bool:
        return self.space.gauge().is_low or self.monitor.memory().is_low

    async def _clone(self, size: Size, finish: _Finish | None = None) -> Machine | None:
        """Restores a clone of the base snapshot. Returns None if there is none, or if it fails."""
        if not self.has_base(size):
            return None
        async with self._starter.restore_semaphore:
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

        if not self._is_low():
            self._bases.count_boot(size)
        had_base = self.has_base(size)
        async with self._starter.boot_semaphore:
            # In a burst, the base snapshot may have been built while this launch waited to boot.
            if not had_base and (restored := await self._clone(size, finish)):
                return restored
            return await retry_if_stalled(attempt)
