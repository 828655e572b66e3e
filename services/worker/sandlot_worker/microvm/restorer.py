"""Starts machines from earlier state: a layer, or the disk of another machine."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from sandlot_shared.domain.compatibility import loads, missing_features
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import layers
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_worker.microvm import boot_script
from sandlot_worker.microvm.host.cgroups import Priority
from sandlot_worker.microvm.layers.cache import LayerCacheManager
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.layers.memory_file import LayerMemory
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.pool.claim import claim_pooled
from sandlot_worker.microvm.pool.pool import Pool
from sandlot_worker.microvm.pool.warmup import REFILL_BACKGROUND_S, prepare_for_pool
from sandlot_worker.microvm.starter import (
    RESTORE_TIMEOUT_S,
    Starter,
    normal_priority_after,
    starting,
)
from sandlot_worker.microvm.vmm.interface import SavedState
from sandlot_worker.microvm.volumes.drive import VolumeSource
from sandlot_worker.microvm.volumes.mounting import mount_volumes


class LayerMissing(Exception):
    """The layer, or its memory, is not in the layer cache. Fetch it and try again."""


class Restorer:
    def __init__(self, starter: Starter, cache_manager: LayerCacheManager) -> None:
        self._starter = starter
        self._cache_manager = cache_manager
        self._layer_cache = cache_manager.layer_cache
        self._memory = LayerMemory(starter.layout.disks)
        self._pools = Pool(self._clone_for_pool, cpus=starter.cpus, min_starting=2)

    async def restore(
        self,
        sandbox_id: str,
        layer_id: str,
        instance: str,
        *,
        memory: bool,
        new_identity: bool,
        boot_size: Size | None,
        volumes: Sequence[VolumeSource],
        mounted: int,
    ) -> Machine:
        with self._cache_manager.pinned(layer_id):
            size, devices, ancestry = self._check_layer(layer_id, memory)
            self._cache_manager.touch(layer_id)
            clone = self._pools.take(layer_id) if memory and new_identity and not mounted else None
            if machine := await claim_pooled(clone, sandbox_id, instance):
                return machine
            folder = self._layer_cache.folder(layer_id)
            inheritance = Inheritance(ancestry, [folder])
            if not memory:
                disk, size = folder / layers.DISK_FILE, boot_size or size
                return await self._boot(sandbox_id, instance, size, disk, inheritance, volumes)
            with self._memory.expecting(layer_id):
                async with self._starter.restore_semaphore:
                    machine = self._starter.new(size, "snapshot", devices=devices)
                    async with starting(machine, _load_timeout_s(size)):
                        await self._load(
                            machine,
                            folder,
                            inheritance,
                            may_share=new_identity,
                            mounted=volumes[:mounted],
                        )
                        await machine.agent.prepare(
                            sandbox_id if new_identity else None, reseed=True
                        )
                        _claim(machine, sandbox_id, instance)
                self._memory.keep_for(layer_id, machine)
                return machine

    async def restore_boot(self, folder: Path, size: Size) -> Machine:
        """The folder is no layer, and is never stored. So the machine's first capture is whole."""
        ancestry = Ancestry(memory_basis=folder.name, kernel=self._starter.platform.kernel)
        with self._memory.expecting(folder.name):
            async with self._starter.restore_semaphore:
                machine = self._starter.new(size, "base_snapshot")
                async with starting(machine, _load_timeout_s(size)):
                    inheritance = Inheritance(ancestry, [folder])
                    await self._load(machine, folder, inheritance, may_share=True)
            self._memory.keep_for(folder.name, machine)
        return machine

    @contextmanager
    def disk_of(self, layer_id: str) -> Iterator[tuple[Path, Inheritance]]:
        """Yields a layer's disk, which is protected from eviction during the block."""
        with self._cache_manager.pinned(layer_id):
            *_, ancestry = self._check_layer(layer_id, memory=False)
            folder = self._layer_cache.folder(layer_id)
            yield folder / layers.DISK_FILE, Inheritance(ancestry, [folder])

    async def boot_disk_of(
        self, old: Machine, instance: str, size: Size, volumes: Sequence[VolumeSource]
    ) -> Machine:
        if not (old.ended.done() or old.paused):
            raise Failed(Cause.WRONG_STATE, "the VM is still using its disk")
        async with old.lineage_lock:
            inheritance = old.resources.lineage.for_same_disk(self._starter.platform.kernel)
            disk = old.resources.files.disk
            return await self._boot(old.sandbox_id, instance, size, disk, inheritance, volumes)

    def size_of_clones(self, layer_id: str) -> Size | None:
        """None if the layer does not load here, or until a create has fetched it."""
        try:
            return self._check_layer(layer_id, memory=True)[0]
        except (LayerMissing, Failed):
            return None

    def set_pools(self, targets: Mapping[str, int]) -> None:
        self._pools.set_targets(targets)

    def pooled_layers(self) -> list[str]:
        return sorted(self._pools.ready_kinds())

    async def close(self) -> None:
        await self._pools.close()
        self._memory.close()

    async def _clone_for_pool(self, layer_id: str) -> Machine:
        with self._cache_manager.pinned(layer_id), self._memory.expecting(layer_id):
            size, devices, ancestry = self._check_layer(layer_id, memory=True)
            folder = self._layer_cache.folder(layer_id)
            inheritance = Inheritance(ancestry, [folder])
            machine = self._starter.new(size, "warm_pool", devices=devices)
            async with (
                starting(machine, _load_timeout_s(size)),
                normal_priority_after(machine, REFILL_BACKGROUND_S),
            ):
                await self._load(machine, folder, inheritance, Priority.BACKGROUND, may_share=True)
                await prepare_for_pool(machine)
            self._memory.keep_for(layer_id, machine)
            return machine

    def _check_layer(self, layer_id: str, memory: bool) -> tuple[Size, layers.Devices, Ancestry]:
        """Checks that the layer is here and can run on this host.

        Raises `LayerMissing` or `Failed`.
        """
        try:
            description = self._layer_cache.describe(layer_id)
        except FileNotFoundError:
            raise LayerMissing(layer_id) from None
        except (OSError, msgspec.DecodeError) as error:
            raise Failed(Cause.START_FAILED, f"cannot read the snapshot: {error}") from error
        saved, ours = description.platform, self._starter.platform
        if description.public or description.size is None or saved is None:
            raise Failed(Cause.START_FAILED, f"{layer_id} is not a sandbox's snapshot")
        if description.format != layers.FORMAT:
            message = f"the snapshot has format {description.format}, not {layers.FORMAT}"
            raise Failed(Cause.SNAPSHOT_INCOMPATIBLE, message)
        vmm = self._starter.vmm
        if saved.architecture != ours.architecture or (memory and not loads(saved, vmm)):
            message = f"it was saved under {saved.compatibility}, not {ours.compatibility}"
            if missing := missing_features(saved, vmm):
                message = f"its guest had CPU features that this host lacks: {', '.join(missing)}"
            raise Failed(Cause.SNAPSHOT_INCOMPATIBLE, f"the snapshot does not load here: {message}")
        if not self._layer_cache.has(layer_id, memory=memory):
            raise LayerMissing(layer_id)
        parent = description.parent
        return (
            description.size,
            saved.devices,
            Ancestry(
                parent=layer_id,
                public=(parent,) if parent and description.parent_is_public else (),
                memory_basis=layer_id if memory else None,
                kernel=(saved if memory else ours).kernel,
            ),
        )

    async def _load(
        self,
        machine: Machine,
        folder: Path,
        inheritance: Inheritance,
        priority: Priority = Priority.NORMAL,
        *,
        may_share: bool,
        mounted: Sequence[VolumeSource] = (),
    ) -> None:
        fd = await self._memory.open(folder.name, folder / layers.MEMORY_FILE, may_share=may_share)
        try:
            state, disk = SavedState(folder, fd), folder / layers.DISK_FILE
            await self._starter.restore(
                machine,
                state,
                disk,
                inheritance,
                priority=priority,
                has_processes=True,
                mounted=mounted,
            )
        finally:
            os.close(fd)

    async def _boot(
        self,
        sandbox_id: str,
        instance: str,
        size: Size,
        disk: Path,
        inheritance: Inheritance,
        volumes: Sequence[VolumeSource],
    ) -> Machine:
        async with self._starter.boot_semaphore:
            machine = await self._starter.boot_new(size, disk, inheritance)
        # The disk's daemons and its start command may keep their files on volumes.
        await mount_volumes(machine, volumes)
        # A tenant chooses how long its script takes, so that must not hold up others' boots.
        await boot_script.run_on_tenants_disk(machine)
        async with starting(machine, RESTORE_TIMEOUT_S):
            # The hostname and machine id derive from the sandbox's id, so this keeps them for the
            # same sandbox and changes them for a new one. Those on the disk may never have been
            # synced.
            await machine.agent.prepare(sandbox_id)
            _claim(machine, sandbox_id, instance)
        return machine


def _load_timeout_s(size: Size) -> float:
    """Allows for copying the layer's memory from a slow disk, at 50 MiB/s."""
    return RESTORE_TIMEOUT_S + size.memory_mib / 50


def _claim(machine: Machine, sandbox_id: str, instance: str) -> None:
    crash_point("worker.restore.loaded")
    machine.claim(sandbox_id, instance)
