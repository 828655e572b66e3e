"""Has the guests that hold much of the host's memory report their free pages, which frees those.

Reporting has a price. A page that was given back costs a fault at its next use. The guest's kernel
also uses such pages last, so over time it writes to all of its memory, and Firecracker saves each
page that was written. A small guest has too little to give for that, so it does not report.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakKeyDictionary

from sandlot_shared.domain.errors import RequestError
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.gauge import MIB
from sandlot_worker.microvm.host.pages import resident_bytes
from sandlot_worker.microvm.machine import Machine

_START_BYTES, _STOP_BYTES = 320 * MIB, 192 * MIB
_ANSWER_TIMEOUT_S = 5


class Reclaimer:
    def __init__(self) -> None:
        # A restored or adopted guest may be reporting or not, so each is told at least once.
        self._is_reporting = WeakKeyDictionary[Machine, bool]()

    async def adjust(self, machines: Iterable[Machine]) -> None:
        """Call it every few seconds. A guest that does not answer is asked again then."""
        await asyncio.gather(*map(self._adjust, list(machines)))

    async def _adjust(self, machine: Machine) -> None:
        is_running = machine.sandbox_id and machine.has_vm and not machine.paused
        if not (is_running and machine.platform.devices.balloon):
            return
        known = self._is_reporting.get(machine)
        wanted = resident_bytes(machine.pid) >= (_STOP_BYTES if known else _START_BYTES)
        if wanted != known:
            # A request whose answer is late may still take effect.
            self._is_reporting.pop(machine, None)
            with suppress(TimeoutError, AgentDisconnected, RequestError):
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    await machine.agent.report_free_pages(wanted)
                self._is_reporting[machine] = wanted
