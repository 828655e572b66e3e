"""Watches the host's free disk and memory, and holds the VMs that would use them up.

Both are overcommitted. `gauge.py` lists what happens at each threshold.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Literal

import structlog

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import HostHealth
from sandlot_shared.runtime.background import Background
from sandlot_worker.microvm.gauge import MIB, FairShares, Gauge, memory_reserve
from sandlot_worker.microvm.host.memory import available_memory, charged_bytes
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.space import DiskSpace
from sandlot_worker.microvm.starter import Starter

# Guests are assumed to use up disk or memory no faster than this. It sets the time to the next
# check.
_FASTEST_BYTES_PER_S = 4096 * MIB
_MIN_PERIOD_S, _MAX_PERIOD_S = 0.05, 1.0
# More than a paused clone of the default size uses, so that a pool does not grow only to shrink
# again.
_CLONE_BYTES = 192 * MIB
# A held VM frees its memory only once it is suspended and stored. Wait for that before holding the
# next largest.
_SUSPEND_WAIT_S = 10

log = structlog.get_logger()


class PressureMonitor:
    def __init__(self, starter: Starter, space: DiskSpace) -> None:
        self._starter = starter
        self._space = space
        self._is_short = {"disk": False, "memory": False}
        self._disk_shares = FairShares[Machine]()
        self._memory_shares = FairShares[Machine]()
        self._held_for_memory_at = -math.inf
        self._stops = Background()

    @property
    def pressure(self) -> Literal["disk", "memory"] | None:
        return "disk" if self._is_short["disk"] else "memory" if self._is_short["memory"] else None

    def memory(self) -> Gauge:
        available_bytes, total_bytes = available_memory(self._starter.cgroups)
        return Gauge(available_bytes, total_bytes, memory_reserve(total_bytes))

    def health(self) -> HostHealth:
        disk, memory = self._space.gauge(), self.memory()
        self._update_levels(disk, memory)
        return HostHealth(
            disk_free_mib=disk.free_mib,
            disk_total_mib=disk.total_bytes // MIB,
            memory_available_mib=memory.free_mib,
            memory_total_mib=memory.total_bytes // MIB,
            pressure=self.pressure,
        )

    def room_for_pools(self) -> int:
        """How many clones of the default size all pools together may hold."""
        if self.pressure:
            return 0
        pooled = sum(
            math.ceil(machine.size.memory_mib / Size().memory_mib)
            for machine in self._starter.machines.values()
            if machine.source == "warm_pool" and not machine.sandbox_id
        )
        memory = self.memory()
        return max(pooled + (memory.free_bytes - memory.comfortable_bytes) // _CLONE_BYTES, 0)

    def has_room_to_wake(self, held: Failure) -> bool:
        gauge = self.memory() if held.cause == Cause.HOST_OUT_OF_MEMORY else self._space.gauge()
        return gauge.free_bytes >= gauge.wake_bytes

    async def watch(self, on_change: Callable[[], None]) -> None:
        """Calls `on_change` when `pressure` changes."""
        reported = self.pressure
        while True:
            try:
                period_s = self._check()
            except OSError as error:
                log.warning("could not measure the host's room", why=str(error))
                period_s = _MAX_PERIOD_S
            if self.pressure != reported:
                reported = self.pressure
                log.warning(
                    "the worker takes no sandboxes" if reported else "it has room", short=reported
                )
                on_change()
            await asyncio.sleep(period_s)

    def _check(self) -> float:
        """Measures once, holds or ends VMs as needed, and returns the time until the next check."""
        disk, memory = self._space.gauge(), self.memory()
        self._update_levels(disk, memory)
        is_read_only = self._space.is_read_only
        machines = [each for each in self._starter.machines.values() if each.has_vm]
        for machine in machines:
            if is_read_only:
                machine.fail_on_lost_write("the datastore has turned read-only")
            else:
                machine.check_writes()
        free = [machine for machine in machines if not machine.held]
        self._share_disk(disk, free)
        self._share_memory(memory, free)
        headroom_bytes = min(each.free_bytes - each.wake_bytes for each in (disk, memory))
        return min(max(headroom_bytes / _FASTEST_BYTES_PER_S, _MIN_PERIOD_S), _MAX_PERIOD_S)

    def _update_levels(self, disk: Gauge, memory: Gauge) -> None:
        for name, gauge in (("disk", disk), ("memory", memory)):
            self._is_short[name] = gauge.is_short(self._is_short[name])

    def _share_disk(self, disk: Gauge, machines: list[Machine]) -> None:
        is_in_reserve = disk.free_bytes < disk.reserve_bytes
        written = {machine: machine.written_bytes() for machine in machines if is_in_reserve}
        for machine in self._disk_shares.exceeded(disk, written):
            why = f"it was filling its worker's disk, which has {disk.free_mib} MiB left"
            self._stops.start(machine.hold(Failure(Cause.HOST_DISK_FULL, why)))

    def _share_memory(self, memory: Gauge, machines: list[Machine]) -> None:
        is_in_reserve = memory.free_bytes < memory.reserve_bytes
        sizes = {
            each: charged_bytes(each.resources.record.cgroup) for each in machines if is_in_reserve
        }
        chosen, what = self._memory_shares.exceeded(memory, sizes), "it was growing"
        is_relief_due = time.monotonic() > self._held_for_memory_at + _SUSPEND_WAIT_S
        if not chosen and memory.free_bytes < memory.floor_bytes and is_relief_due:
            # No VM is growing, so another process is. The kernel would kill the largest VMM for it,
            # so hold that VM first.
            sandboxes = [machine for machine in sizes if machine.sandbox_id]
            chosen, what = sorted(sandboxes, key=sizes.__getitem__)[-1:], "it was the largest"
        for machine in chosen:
            self._held_for_memory_at = time.monotonic()
            why = f"{what} on a worker that has {memory.free_mib} MiB of memory left"
            self._stops.start(machine.hold(Failure(Cause.HOST_OUT_OF_MEMORY, why)))
