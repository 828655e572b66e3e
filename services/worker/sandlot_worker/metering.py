"""Puts the CPU time of one sandbox's VMs into its history, as the host measures it."""

import os
from contextlib import suppress

from sandlot_shared.events import UsageSampled
from sandlot_shared.processes import stat_fields
from sandlot_worker.journal import Journal
from sandlot_worker.machines import Machine

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class CpuMeter:
    """Counts from when a VM is the sandbox's, so not its time in a pool."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._counted: dict[Machine, int] = {}

    def begin(self, machine: Machine) -> None:
        self._counted[machine] = _ticks(machine)

    def sample(self, least_s: float) -> None:
        for machine in self._counted:
            self._sample(machine, least_s)

    def finish(self, machine: Machine) -> None:
        if machine in self._counted:
            self._sample(machine, 0)
            del self._counted[machine]

    def _sample(self, machine: Machine, least_s: float) -> None:
        ticks = _ticks(machine)
        if (used_s := (ticks - self._counted[machine]) / _TICKS_PER_S) > least_s:
            self._journal.note_always(machine.sandbox_id, UsageSampled(used_s))
            self._counted[machine] = ticks


def _ticks(machine: Machine) -> int:
    if not machine.ended.done():
        with suppress(FileNotFoundError, ProcessLookupError):
            fields = stat_fields(machine.pid)
            return int(fields[11]) + int(fields[12])
    return 0
