"""Records what workers report, and mends every difference between them and the record."""

from datetime import UTC, datetime

import structlog

from sandlot_scheduler.dispatch import Dispatcher
from sandlot_scheduler.isolation import isolated
from sandlot_shared import telemetry
from sandlot_shared.crash_points import crash_point
from sandlot_shared.errors import Refusal
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import Sandbox, commands, decide
from sandlot_shared.messages import Report
from sandlot_shared.store import Store, sandboxes

log = structlog.get_logger()


class Reconciler:
    def __init__(self, store: Store, dispatcher: Dispatcher) -> None:
        self._store = store
        self._dispatcher = dispatcher

    async def record(self, command: commands.Observe | commands.ObserveTransfer) -> None:
        report = command.report
        sandbox = self._dispatcher.take_ordered(report.sandbox_id)
        # An append finds out if that state is old. To append nothing takes the present one.
        if sandbox is None or not decide(sandbox, command, datetime.now(UTC)):
            try:
                sandbox = await sandboxes.load(self._store, report.sandbox_id)
            except Refusal:
                log.warning("a report names an unknown sandbox", sandbox_id=report.sandbox_id)
                return
        active = sandbox.active
        if active:
            crash_point(f"scheduler.answered.{active.kind}.{active.stage}")
        operation_id = active.id if active else None
        with telemetry.span("scheduler.record", report.traceparent, operation_id=operation_id):
            await self._dispatcher.apply(sandbox, command)

    async def mend(
        self, worker_id: str, at_odds: list[Sandbox], reports: dict[str, Report]
    ) -> None:
        for sandbox in at_odds:
            with isolated(sandbox):
                if sandbox.worker_id == worker_id:
                    await self._mend(sandbox, worker_id, reports.get(sandbox.id))
                else:
                    await self._dispatcher.dismiss(sandbox, worker_id)

    async def _mend(self, sandbox: Sandbox, worker_id: str, report: Report | None) -> None:
        """A sandbox without a report is not taken for lost: the heartbeat may be older than the
        record. The worker gets the order again, and its answer decides.
        """
        if report:
            for command in commands.Recover(worker_id, report), commands.Observe(worker_id, report):
                if decide(sandbox, command, datetime.now(UTC)):
                    await self._dispatcher.apply(sandbox, command)
                    return
        if (
            report is None
            or report.rank < (sandbox.epoch, sandbox.goal_version)
            or report.phase != sandbox.goal
        ):
            await self._dispatcher.send_order(sandbox)
        elif (limit_s := sandbox.spec.timers.idle_timeout_s) and report.idle_s >= limit_s:
            tick = commands.Tick(new_id(Kind.OPERATION, self._store.region), report.idle_s)
            await self._dispatcher.apply(sandbox, tick)
