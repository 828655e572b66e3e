"""Detects whether a guest has changed since its newest stored capture.

The scheduler skips the default checkpoint of a guest that has not.
"""

import asyncio
import time
from contextlib import aclosing

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.messages import Start
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.sandboxes.idle import IdleTracker

# An idle guest's timers use less than this share of a CPU, and its kernel's background work comes
# in shorter bursts than this.
_IDLE_CPUS = 0.01
_BURST_CPU_S = 0.5
_LIST_TIMEOUT_S = 5


class ChangeTracker:
    """A change is a call into the guest, or disk writes or CPU use of its VMM."""

    def __init__(self, idle: IdleTracker) -> None:
        self._idle = idle
        # Assume a change, since nothing is known about the time before this worker process.
        self._has_worked = True
        self._unstored_layer: str | None = None
        self._is_blank = False
        self._calls = self._written_bytes = 0
        self._cpu_s = self._burst_s = self._looked_at = 0.0

    def is_changed(self, machine: Machine) -> bool:
        """Also samples the VMM's CPU time, so it should be called every few seconds."""
        if not (self._has_worked or self._unstored_layer):
            cpu_s, now = machine.cpu_s(), time.monotonic()
            idle_s = _IDLE_CPUS * (now - self._looked_at)
            self._burst_s = max(self._burst_s + cpu_s - self._cpu_s - idle_s, 0)
            self._cpu_s, self._looked_at = cpu_s, now
            is_busy = machine.written_bytes() > self._written_bytes or self._burst_s > _BURST_CPU_S
            was_called = self._idle.calls_begun > self._calls
            self._has_worked = was_called or (is_busy and not self._is_blank)
        return self._has_worked or self._unstored_layer is not None

    def on_start(self, machine: Machine, start: Start) -> None:
        # A blank guest runs none of its owner's code before its first call. Its only write is its
        # hostname, which is no change.
        self._is_blank = not (start.brings_state or start.recipe)
        self._has_worked = not (self._is_blank or start.layer_id) or self._idle.has_open_calls
        self._unstored_layer = None
        self._calls = self._idle.calls_begun
        self._measure_from(machine, machine.written_bytes())

    async def before_capture(self, machine: Machine, layer_id: str, memory: bool) -> None:
        """Starts a new period. The guest still counts as changed until the layer is stored.

        If the layer lacks its memory, it does so afterwards too.
        """
        is_busy = not memory or (not machine.paused and await _runs_commands(machine))
        self._is_blank &= self._idle.calls_begun == self._calls and not self._has_worked
        self._has_worked = is_busy or self._idle.has_open_calls
        self._unstored_layer = layer_id
        self._calls = self._idle.calls_begun

    def after_capture(self, machine: Machine) -> None:
        """Discounts the writes and the CPU time that the VMM used for the capture itself."""
        self._measure_from(machine, machine.written_at_last_save)

    def on_stored(self, layer_id: str) -> None:
        if layer_id == self._unstored_layer:
            self._unstored_layer = None

    def _measure_from(self, machine: Machine, written_bytes: int) -> None:
        self._written_bytes = written_bytes
        self._cpu_s, self._burst_s, self._looked_at = machine.cpu_s(), 0, time.monotonic()


async def _runs_commands(machine: Machine) -> bool:
    """Whether a command is running. Assumes so if the guest does not answer."""
    listing = machine.agent.call(calls.ListCommands())
    try:
        async with asyncio.timeout(_LIST_TIMEOUT_S), aclosing(listing):
            return any(
                [isinstance(each, calls.CommandStatus) and not each.end async for each in listing]
            )
    except (TimeoutError, AgentDisconnected, RequestError):
        return True
