"""Starts machines from state that a sandbox had before: a layer, or an ended machine's disk."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sandlot_shared import layers
from sandlot_shared.crash_points import crash_point
from sandlot_shared.errors import Cause, Failed
from sandlot_shared.sizes import Size
from sandlot_worker.machines.claiming import from_pool
from sandlot_worker.machines.layer_memory import LayerMemory
from sandlot_worker.machines.lineage import Ancestry, Inheritance
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.pool import Pool
from sandlot_worker.machines.shelf import ShelfKeeper
from sandlot_worker.machines.starter import RESTORE_TIMEOUT_S, Starter, again_if_stalled, starting
from sandlot_worker.vmm.interface import SavedState


class LayerMissing(Exception):
    """The shelf lacks the layer, or its memory. Fetch it and try again."""


class Restorer:
    def __init__(self, starter: Starter, keeper: ShelfKeeper) -> None:
        self._starter = starter
        self._keeper = keeper
        self._shelf = keeper.shelf
        self._memory = LayerMemory(starter.layout.disks)
        self._pools = Pool(self._clone_for_pool)

    async def restore(
        self,
        sandbox_id: str,
        layer_id: str,
        instance: str,
        *,
        memory: bool,
        new_identity: bool,
        boot_size: Size | None,
    ) -> Machine:
        with self._keeper.pinned(layer_id):
            size, ancestry = self._examine(layer_id, memory)
            self._keeper.note_use(layer_id)
            clone = self._pools.take(layer_id) if memory and new_identity else None
            if machine := await from_pool(clone, sandbox_id, instance):
                return machine
            folder = self._shelf.folder(layer_id)
            inheritance = Inheritance(ancestry, [folder])
            if not memory:
                disk = folder / layers.DISK_FILE
                return await self._boot(sandbox_id, instance, boot_size or size, disk, inheritance)
            with self._memory.expecting(layer_id):
                async with self._starter.restore_turns:
                    machine = self._starter.new(size, "snapshot")
                    async with starting(machine, _load_timeout_s(size)):
                        await self._load(machine, folder, inheritance, may_share=new_identity)
                        await machine.agent.prepare(
                            sandbox_id if new_identity else None, reseed=True
                        )
                        _claim(machine, sandbox_id, instance)
                self._memory.keep_for(layer_id, machine)
                return machine

    @contextmanager
    def disk_of(self, layer_id: str) -> Iterator[tuple[Path, Inheritance]]:
        """Kept on the shelf meanwhile."""
        with self._keeper.pinned(layer_id):
            _, ancestry = self._examine(layer_id, memory=False)
            folder = self._shelf.folder(layer_id)
            yield folder / layers.DISK_FILE, Inheritance(ancestry, [folder])

    async def boot_disk_of(self, dead: Machine, instance: str) -> Machine:
        if not dead.ended.done():
            raise Failed(Cause.WRONG_STATE, "the VM is still using its disk")
        async with dead.lineage_lock:
            inheritance = dead.parts.lineage.for_same_disk(self._starter.platform.kernel)
            disk = dead.parts.files.disk
            return await self._boot(dead.sandbox_id, instance, dead.size, disk, inheritance)

    def set_pools(self, wanted: Mapping[str, int], room: int) -> None:
        """A layer that is not here gets its pool once a create has fetched it.

        `room` counts clones of the default size, and the pools take it in turns.
        """
        costs, targets = {}, Counter[str]()
        for layer_id in sorted(wanted):
            with suppress(LayerMissing, Failed):
                size, _ = self._examine(layer_id, memory=True)
                costs[layer_id] = math.ceil(size.memory_mib / Size().memory_mib)
        for turn in range(max(wanted.values(), default=0)):
            for layer_id, cost in costs.items():
                if turn < wanted[layer_id] and cost <= room:
                    targets[layer_id] += 1
                    room -= cost
        self._pools.set_targets(targets)

    async def close(self) -> None:
        await self._pools.close()
        self._memory.close()

    async def _clone_for_pool(self, layer_id: str) -> Machine:
        with self._keeper.pinned(layer_id), self._memory.expecting(layer_id):
            size, ancestry = self._examine(layer_id, memory=True)
            folder = self._shelf.folder(layer_id)
            async with self._starter.restore_turns:
                machine = self._starter.new(size, "warm_pool")
                async with starting(machine, _load_timeout_s(size)):
                    await self._load(
                        machine, folder, Inheritance(ancestry, [folder]), may_share=True
                    )
                    await machine.agent.prepare(None, reseed=True)
                    await machine.set_paused(True)
            self._memory.keep_for(layer_id, machine)
            return machine

    def _examine(self, layer_id: str, memory: bool) -> tuple[Size, Ancestry]:
        try:
            description = self._shelf.describe(layer_id)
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
        if saved.architecture != ours.architecture or (
            memory and saved.compatibility != ours.compatibility
        ):
            message = f"it was saved under {saved.compatibility}, not {ours.compatibility}"
            raise Failed(Cause.SNAPSHOT_INCOMPATIBLE, f"the snapshot does not load here: {message}")
        if not self._shelf.has(layer_id, memory=memory):
            raise LayerMissing(layer_id)
        parent = description.parent
        return description.size, Ancestry(
            parent=layer_id,
            public=(parent,) if parent and description.parent_is_public else (),
            memory_basis=layer_id if memory else None,
            kernel=(saved if memory else ours).kernel,
        )

    async def _load(
        self, machine: Machine, folder: Path, inheritance: Inheritance, *, may_share: bool
    ) -> None:
        fd = await self._memory.open(folder.name, folder / layers.MEMORY_FILE, may_share=may_share)
        try:
            state = SavedState(folder, fd)
            await self._starter.restore(
                machine, state, folder / layers.DISK_FILE, inheritance, has_processes=True
            )
        finally:
            os.close(fd)

    async def _boot(
        self, sandbox_id: str, instance: str, size: Size, disk: Path, inheritance: Inheritance
    ) -> Machine:
        async def attempt(timeout_s: float) -> Machine:
            machine = self._starter.new(size, "boot")
            async with starting(machine, timeout_s):
                await self._starter.boot_disk(machine, disk, inheritance)
                # An identity follows from the sandbox's id, so this keeps or renews it as is due.
                # The disk cannot be asked: the guest may never have synced it.
                await machine.agent.prepare(sandbox_id)
                _claim(machine, sandbox_id, instance)
            return machine

        async with self._starter.boot_turns:
            return await again_if_stalled(attempt)


def _load_timeout_s(size: Size) -> float:
    """Siblings wait for a copy of the memory, which a slow disk fills at 50 MiB/s."""
    return RESTORE_TIMEOUT_S + size.memory_mib / 50


def _claim(machine: Machine, sandbox_id: str, instance: str) -> None:
    crash_point("worker.restore.loaded")
    machine.claim(sandbox_id, instance)
