"""All the sandboxes that this worker holds."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import structlog
from msgspec.structs import replace

from sandlot_shared.background import afterwards
from sandlot_shared.ids import Kind, is_id
from sandlot_shared.messages import Order, Phase, Report
from sandlot_shared.sizes import Size
from sandlot_worker.berth import Berth
from sandlot_worker.builds.builder import Workshop
from sandlot_worker.machines import Machine
from sandlot_worker.records import Record, Records

log = structlog.get_logger()

_FAILED_PER_HEARTBEAT = 200
_BRIEF_MESSAGE_LENGTH = 200
# So that an idle sandbox adds an event only every few minutes.
_LEAST_SAMPLE_S = 1


class Berths:
    def __init__(
        self,
        workshop: Workshop,
        records: Records,
        send: Callable[[Report], None],
    ) -> None:
        self._workshop = workshop
        self._records = records
        self._send = send
        self._berths: dict[str, Berth] = {}

    async def adopt(self) -> None:
        """Take over what the last worker process left, and report on all of it."""
        machines: defaultdict[str, list[Machine]] = defaultdict(list)
        for machine in await self._workshop.host.adopt():
            machines[machine.sandbox_id].append(machine)
        for record in self._records.held():
            self._add(record, machines.pop(record.order.sandbox_id, [])).converge()
        for sandbox_id, found in machines.items():
            # Its record is lost. This order changes nothing, and any real one outranks it.
            order = Order(sandbox_id=sandbox_id, epoch=0, version=0, goal=Phase.FROZEN, size=Size())
            self._add(Record(order), found).converge()

    def get(self, sandbox_id: str) -> Berth | None:
        return self._berths.get(sandbox_id)

    def holdings(self) -> list[Report]:
        """Failed sandboxes take no slot, so there can be more than a message holds: they take
        turns, and all go without the long part of their reports.
        """
        live: list[Report] = []
        failed: list[Report] = []
        for berth in self._berths.values():
            if report := berth.record.report:
                settled = report.phase == berth.record.order.goal == Phase.STOPPED
                (failed if settled else live).append(_brief(report, berth.idle_s()))
        return live + random.sample(failed, min(len(failed), _FAILED_PER_HEARTBEAT))

    def fenced(self) -> list[str]:
        return [sandbox_id for sandbox_id, berth in self._berths.items() if berth.is_fenced]

    def follow_lease(self) -> None:
        for berth in self._berths.values():
            berth.follow_lease()

    def save_activity(self) -> None:
        for berth in self._berths.values():
            berth.save_activity()

    async def sample_usage(self) -> None:
        for berth in self._berths.values():
            berth.meter.sample(_LEAST_SAMPLE_S)

    def live_sizes(self) -> list[Size]:
        orders = (berth.record.order for berth in self._berths.values())
        return [order.size for order in orders if order.goal not in (Phase.STOPPED, Phase.GONE)]

    def accept(self, order: Order) -> None:
        if not is_id(order.sandbox_id, Kind.SANDBOX):
            log.error("passed over an order without a sandbox's id", sandbox_id=order.sandbox_id)
        elif self._workshop.lease.distrusts(order):
            log.info("passed over an order from before the lease", sandbox_id=order.sandbox_id)
        elif berth := self._berths.get(order.sandbox_id):
            berth.accept(order)
        elif (gone := self._records.gone(order.sandbox_id)) is None or order.rank > gone.order.rank:
            self._add(Record(order), []).converge()
        elif order.rank == gone.order.rank and gone.report:
            self._send(gone.report)

    async def stop(self) -> None:
        await asyncio.gather(*(berth.stop() for berth in self._berths.values()))

    def _add(self, record: Record, machines: list[Machine]) -> Berth:
        berth = Berth(record, machines, self._workshop, self._records, self._on_report)
        self._berths[record.order.sandbox_id] = berth
        return berth

    def _on_report(self, report: Report) -> None:
        self._send(report)
        afterwards(partial(self._workshop.uploads.discard, report.sandbox_id))
        berth = self._berths.get(report.sandbox_id)
        if berth and report.phase == Phase.GONE and report.rank == berth.record.order.rank:
            self._records.retire(report.sandbox_id)
            del self._berths[report.sandbox_id]


def _brief(report: Report, idle_s: float) -> Report:
    if failure := report.failure:
        failure = replace(failure, message=failure.message[:_BRIEF_MESSAGE_LENGTH])
    return replace(report, failure=failure, idle_s=idle_s, traceparent=None)
