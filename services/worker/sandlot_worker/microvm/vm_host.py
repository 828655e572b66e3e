"""`VmHost`, the interface through which the rest of the worker starts and saves VMs."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Self

import structlog

from sandlot_shared.domain.built_ins import BUILT_INS
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import VolumeOrder
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm import boot_script
from sandlot_worker.microvm.adoption import adopt_machines
from sandlot_worker.microvm.architectures import host_architecture
from sandlot_worker.microvm.guest_image.tools import Progress
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.launcher import Launcher
from sandlot_worker.microvm.layers.bases import MAX_BASES, BaseSnapshots
from sandlot_worker.microvm.layers.cache import LayerCacheManager
from sandlot_worker.microvm.layers.capture import CaptureJob
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.pool.claim import claim_pooled, claim_running
from sandlot_worker.microvm.pool.pool import Pool
from sandlot_worker.microvm.pool.sizing import ALL_TENANTS, BuiltIn, Kind, PoolSizer
from sandlot_worker.microvm.pressure import PressureMonitor
from sandlot_worker.microvm.reclaim import Reclaimer
from sandlot_worker.microvm.release import unmount_if_read_only
from sandlot_worker.microvm.restorer import Restorer
from sandlot_worker.microvm.root_disks import RootDisk, RootDisks
from sandlot_worker.microvm.setup import set_up
from sandlot_worker.microvm.space import DiskSpace
from sandlot_worker.microvm.starter import Starter
from sandlot_worker.microvm.volumes.capture import VolumeCapture
from sandlot_worker.microvm.volumes.drive import VolumeSource
from sandlot_worker.microvm.volumes.mounting import find_sources

# The programs that VMs need, each with the Debian package that provides it.
HOST_PACKAGES = {
    host_architecture().qemu_binary: host_architecture().qemu_package,
    "mkfs.btrfs": "btrfs-progs",
    "debugfs": "e2fsprogs",
    "nft": "nftables",
    "losetup": "mount",
    "skopeo": "skopeo",
}

log = structlog.get_logger()


class VmHost:
    """Owns the data folder's VMs, base snapshots, warm pools and layer cache."""

    def __init__(
        self, starter: Starter, choice_reason: str, lock_fd: int, settings: HostSettings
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
        # A saved boot stands for a new one only while these stay the same.
        self.boot_conditions = (starter.image.digest, starter.vmm.boot_fingerprint)
        # Set whenever `pool_ready` changes. Whoever waits for it clears it.
        self.pool_changed = asyncio.Event()
        self._starter = starter
        self._lock_fd: int | None = lock_fd
        self.space = DiskSpace(starter.layout)
        self._root_disks = RootDisks(starter, settings, self.space)
        self._bases = BaseSnapshots(starter, self._root_disks)
        self._launcher = Launcher(starter, self._root_disks, self._bases, self._is_low)
        self._pool = Pool(self._bases.clone_for_pool, self.pool_changed.set, starter.cpus)
        self._built_in_pools = Pool(
            self._bases.clone_built_in_for_pool, cpus=starter.cpus, min_starting=2
        )
        self._pool_sizer = PoolSizer(
            settings.auto_pool_size, settings.auto_pool_memory_mib, settings.auto_pool_window_s
        )
        self._reclaimer = Reclaimer()
        self.monitor = PressureMonitor(starter, self.space)
        self._cache_manager = LayerCacheManager(
            starter.layout.layer_cache, self.space, settings.snapshot_cache_gib
        )
        self._restorer = Restorer(starter, self._cache_manager)

    @classmethod
    async def open(
        cls, settings: HostSettings, progress: Callable[[str], None] = lambda step: None
    ) -> Self:
        """Locks the data folder, mounts its datastore and chooses a VMM. VMs are left running.

        `progress` may be called from another thread.
        """
        layout = Layout(settings)
        lock_fd = layout.lock()
        try:
            await in_thread(unmount_if_read_only, layout)
            starter, choice_reason = await set_up(settings, layout, progress)
            return cls(starter, choice_reason, lock_fd, settings)
        except BaseException:
            os.close(lock_fd)
            raise

    def set_root_certificate(self, root_certificate: str) -> None:
        self._starter.root_certificate = root_certificate

    async def adopt(self) -> list[Machine]:
        """Returns the previous worker's claimed machines, also ended ones. Clears away the rest."""
        machines = await adopt_machines(self._starter)
        await in_thread(self._root_disks.remove_outdated)
        await self._bases.evict()
        await self._cache_manager.clear_abandoned_drafts()
        return machines

    async def launch(
        self,
        sandbox_id: str,
        size: Size,
        instance: str = "",
        template: str = DEFAULT_TEMPLATE,
        progress: Progress = lambda step: None,
    ) -> Machine:
        """Starts a sandbox from a built-in template: from the warm pool, a base snapshot or a boot.

        The machine is running and claimed. After `Failed` or a cancellation, nothing is left of it.
        `instance` tells apart the machines of one sandbox.
        """
        if (kind := BuiltIn(template, size)) == (DEFAULT_TEMPLATE, Size()):
            clone = self._pool.take(size)
        else:
            self._pool_sizer.count_create(ALL_TENANTS, kind, time.monotonic())
            clone = self._built_in_pools.take(kind)
        finish = partial(claim_running, sandbox_id=sandbox_id, instance=instance)
        return await claim_pooled(clone, sandbox_id, instance) or await self._launcher.start(
            template, size, progress, finish
        )

    async def start_built_in(self, template: str, size: Size, progress: Progress) -> Machine:
        """Like `launch`, but the machine is unclaimed."""
        return await self._launcher.start(template, size, progress, _leave_unclaimed)

    async def built_in_disk(self, template: str, progress: Progress) -> RootDisk:
        """Builds the disk if this worker lacks it. Raises `Failed`."""
        return await self._root_disks.ensure(template, progress)

    async def prepare_built_in(self, template: str, progress: Progress) -> None:
        """Does all that the first create in the template's default size would wait for."""
        await self._launcher.prepare(template, BUILT_INS[template].size, progress)

    def prepared_templates(self) -> tuple[str, ...]:
        return self._root_disks.prepared()

    async def capture(
        self,
        machine: Machine,
        layer_id: str,
        *,
        then_resume: bool,
        memory: bool = True,
        on_resumed: Callable[[], None] | None = None,
        volumes: VolumeCapture | None = None,
    ) -> float:
        """Saves the machine's state as a durable layer. Returns the milliseconds it was paused.

        If the layer exists already, it is kept. After `Failed`, nothing is left of a new one.
        `on_resumed` is called once the guest runs again, which is before the layer is written out.
        """
        volumes = volumes or self.volume_capture(machine, ())
        capture = CaptureJob(
            machine, layer_id, memory, self._cache_manager, self.space, on_resumed, volumes
        )
        return await capture.run(then_resume)

    def volume_capture(self, machine: Machine, volumes: Sequence[VolumeOrder]) -> VolumeCapture:
        """Commit it, or pass it to `capture`, which saves the volumes at the same moment."""
        return VolumeCapture(machine, volumes, self._cache_manager)

    def volume_sources(
        self, volumes: Sequence[VolumeOrder], earlier: Machine | None = None
    ) -> list[VolumeSource]:
        """Raises `VolumeMissing`. Pin their layers until they are mounted."""
        sources = find_sources(volumes, self._cache_manager.layer_cache, earlier)
        for layer_id in filter(None, (each.layer_id for each in volumes)):
            self._cache_manager.touch(layer_id)
        return sources

    def pinned(self, *layer_ids: str) -> AbstractContextManager[None]:
        return self._cache_manager.pinned(*layer_ids)

    async def rebase(self, machine: Machine, layer_id: str, drive: int | None = None) -> None:
        """Makes a stored capture of the machine, or of a drive, the parent of its next one."""
        lineage = (machine.resources if drive is None else machine.resources.drives[drive]).lineage
        async with machine.lineage_lock:
            try:
                with self._cache_manager.pinned(layer_id):
                    folder = self._cache_manager.layer_cache.folder(layer_id)
                    await in_thread(lineage.rebase, folder)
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
        volumes: Sequence[VolumeSource] = (),
        mounted: int = 0,
    ) -> Machine:
        """Starts a machine from a layer or its disk alone. Raises `LayerMissing` or `Failed`.

        A boot mounts the `volumes`. The layer's memory has the first `mounted` of them, and the
        caller mounts the rest.
        """
        return await self._restorer.restore(
            sandbox_id,
            layer_id,
            instance,
            memory=memory,
            new_identity=new_identity,
            boot_size=boot_size,
            volumes=volumes,
            mounted=mounted,
        )

    async def boot_disk_of(
        self,
        old: Machine,
        instance: str,
        size: Size | None = None,
        volumes: Sequence[VolumeSource] = (),
    ) -> Machine:
        """Boots a copy of an ended or paused machine's disk, and leaves `old` as it is."""
        return await self._restorer.boot_disk_of(old, instance, size or old.size, volumes)

    async def start_for_build(
        self,
        size: Size,
        disk: Path,
        inherited: Inheritance | None = None,
        *,
        run_boot_script: bool = True,
    ) -> Machine:
        """Boots an unclaimed machine. `inherited` names the layer that `disk` derives from."""
        orphan = Inheritance(Ancestry(kernel=self.platform.kernel), [])
        async with self._starter.boot_semaphore:
            machine = await self._starter.boot_new(size, disk, inherited or orphan)
        if run_boot_script:
            await boot_script.run_on_tenants_disk(machine)
        return machine

    async def restore_boot(self, folder: Path, size: Size) -> Machine:
        """Restores an unclaimed machine that was saved under the present `boot_conditions`."""
        return await self._restorer.restore_boot(folder, size)

    async def boot_layer_for_build(self, size: Size, layer_id: str) -> Machine:
        with self._restorer.disk_of(layer_id) as (disk, inherited):
            return await self.start_for_build(size, disk, inherited)

    def layers(self) -> list[str]:
        """The ids of the tenants' layers in the layer cache."""
        return self._cache_manager.tenant_layers()

    def public_layers(self) -> list[str]:
        """The public layers that this host has, or that a machine or a layer here descends from."""
        held = {
            *self._root_disks.layer_ids(),
            *self._bases.digests(),
            *self._cache_manager.public_layers(),
        }
        for machine in self._starter.machines.values():
            held.update(machine.resources.lineage.ancestry.public)
        return sorted(held)

    async def evict_layers(self, discard: list[str]) -> None:
        """Removes the layers in `discard`, then stored layers beyond the cache's limits."""
        if not self.space.is_read_only:
            # The host's own root disks stay, or a fetch would download them again.
            with self._cache_manager.pinned(*self._root_disks.layer_ids()):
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

    async def reclaim_memory(self) -> None:
        await self._reclaimer.adjust(self._starter.machines.values())

    async def prepare_base(self, size: Size) -> None:
        await self._bases.ensure(size)

    def has_base(self, size: Size, template: str = DEFAULT_TEMPLATE) -> bool:
        return self._launcher.has_base(size, template)

    def set_pool(self, size: Size, count: int) -> None:
        self._pool.set_targets({size: count})

    def count_create(self, tenant_id: str, layer_id: str) -> None:
        """Notes a create from a tenant's template, so that its pool can follow the demand."""
        self._pool_sizer.count_create(tenant_id, layer_id, time.monotonic())

    def set_template_pools(self, set_sizes: Mapping[str, int], room: int) -> None:
        """Sizes all pools but `base`'s. `room` counts clones of the default size."""
        targets = self._pool_sizer.targets(set_sizes, self._size_of_clones, room, time.monotonic())
        self._restorer.set_pools({k: n for k, n in targets.items() if isinstance(k, str)})
        self._built_in_pools.set_targets(
            {k: n for k, n in targets.items() if isinstance(k, BuiltIn)}
        )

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
            await self._built_in_pools.close()
            await self._bases.close()
            await self._root_disks.close()
            await self._restorer.close()
            for machine in list(self._starter.machines.values()):
                await machine.detach()
        finally:
            os.close(lock_fd)

    def _size_of_clones(self, kind: Kind) -> Size | None:
        if isinstance(kind, str):
            return self._restorer.size_of_clones(kind)
        return kind.size if self.has_base(kind.size, kind.template) else None

    def _is_low(self) -> bool:
        return self.space.gauge().is_low or self.monitor.memory().is_low


async def _leave_unclaimed(machine: Machine) -> Machine:
    return machine
