"""Keeps a `SandboxRunner` for each sandbox on this worker, and routes orders to them."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import Order, Phase, Report
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.sandboxes.context import WorkerContext
from sandlot_worker.sandboxes.records import SandboxRecord
from sandlot_worker.sandboxes.runner import SandboxRunner

log = structlog.get_logger()

_FAILED_PER_HEARTBEAT = 200
_BRIEF_MESSAGE_LENGTH = 200
# CPU time is reported only once this much has built up, so an idle sandbox adds an event only every
# few minutes.
_MIN_SAMPLE_S = 1


class SandboxManager:
    def __init__(self, context: WorkerContext, send: Callable[[Report], None]) -> None:
        self._context = context
        self._records = context.records
        self._send = send
        self._runners: dict[str, SandboxRunner] = {}

    async def adopt(self) -> None:
        """Takes over the sandboxes of the previous worker process, and reports on each."""
        machines: defaultdict[str, list[Machine]] = defaultdict(list)
        for machine in await self._context.host.adopt():
            machines[machine.sandbox_id].append(machine)
        for record in self._records.held():
            self._add(record, machines.pop(record.order.sandbox_id, [])).converge()
        for sandbox_id, found in machines.items():
            # This VM's record is lost. Give it a placeholder order that changes nothing, and that
            # any real order outranks.
            order = Order(sandbox_id=sandbox_id, epoch=0, version=0, goal=Phase.FROZEN, size=Size())
            self._add(SandboxRecord(order), found).converge()

    def get(self, sandbox_id: str) -> SandboxRunner | None:
        return self._runners.get(sandbox_id)

    def holdings(self) -> list[Report]:
        """The last report on each sandbox, shortened for a heartbeat.

        Failed sandboxes take no slot, so there may be more than fit in a message. Each heartbeat
        carries a random sample of those.
        """
        live: list[Report] = []
        failed: list[Report] = []
        for runner in self._runners.values():
            if report := runner.record.report:
                settled = report.phase == runner.record.order.goal == Phase.STOPPED
                (failed if settled else live).append(_brief(report, runner))
        return live + random.sample(failed, min(len(failed), _FAILED_PER_HEARTBEAT))

    def starting(self) -> dict[str, tuple[int, int]]:
        """The order's rank for each sandbox that has no report yet, or only a request for a fetch.

        After the fetch it starts under a higher order, which `holdings` does not show.
        """
        records = (runner.record for runner in self._runners.values())
        return {
            each.order.sandbox_id: each.order.rank
            for each in records
            if each.report is None or each.report.lacks_layer
        }

    def fenced(self) -> list[str]:
        return [sandbox_id for sandbox_id, runner in self._runners.items() if runner.is_fenced]

    def follow_lease(self) -> None:
        for runner in self._runners.values():
            runner.follow_lease()

    def repair_records(self, open_commands: dict[str, list[str]]) -> None:
        for sandbox_id, command_ids in open_commands.items():
            if (runner := self._runners.get(sandbox_id)) and runner.commands.recorder:
                runner.commands.recorder.repair(command_ids)

    def save_activity(self) -> None:
        for runner in self._runners.values():
            runner.save_activity()

    async def sample_usage(self) -> None:
        for runner in self._runners.values():
            runner.meter.sample(_MIN_SAMPLE_S)

    def live_sizes(self) -> list[Size]:
        orders = (runner.record.order for runner in self._runners.values())
        return [order.size for order in orders if order.goal not in (Phase.STOPPED, Phase.GONE)]

    def accept(self, order: Order) -> None:
        """Passes an order to its runner. A late order for a deleted sandbox starts nothing."""
        # The id becomes a file name. Its kind does not matter: a build's VM has an id of its own.
        if region_of(order.sandbox_id, *Kind) is None:
            log.error("ignored an order with a malformed id", sandbox_id=order.sandbox_id)
        elif self._context.lease.is_stale(order):
            log.info("ignored an order from before the lease", sandbox_id=order.sandbox_id)
        elif runner := self._runners.get(order.sandbox_id):
            runner.accept(order)
        elif (gone := self._records.gone(order.sandbox_id)) is None or order.rank > gone.order.rank:
            self._add(SandboxRecord(order), []).converge()
        elif order.rank == gone.order.rank and gone.report:
            self._send(gone.report)

    async def stop(self) -> None:
        await asyncio.gather(*(runner.stop() for runner in self._runners.values()))

    def _add(self, record: SandboxRecord, machines: list[Machine]) -> SandboxRunner:
        runner = SandboxRunner(record, machines, self._context, self._on_report)
        self._runners[record.order.sandbox_id] = runner
        return runner

    def _on_report(self, report: Report) -> None:
        self._send(report)
        # A build that waits for its parent's layer still needs its upload.
        if not report.lacks_layer:
            self._context.uploads.discard(report.sandbox_id)
        runner = self._runners.get(report.sandbox_id)
        if runner and report.phase == Phase.GONE and report.rank == runner.record.order.rank:
            self._records.retire(report.sandbox_id)
            del self._runners[report.sandbox_id]


def _brief(report: Report, runner: SandboxRunner) -> Report:
    if failure := report.failure:
        failure = replace(failure, message=failure.message[:_BRIEF_MESSAGE_LENGTH])
    idle_s, is_changed = runner.idle_s(), runner.is_changed()
    return replace(report, failure=failure, idle_s=idle_s, is_changed=is_changed, traceparent=None)
