"""The step that every resource takes: load it, record what is due, and send what follows.

A message, a report, a sweep and a heartbeat all lead here. The step acts only on the recorded
state, so it can be repeated, and taken by several schedulers at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Generic

import structlog

from sandlot_scheduler.controllers.deadlines import Deadlines
from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_shared.domain.commands import Observe, ObserveTransfer
from sandlot_shared.domain.decider import R
from sandlot_shared.protocol.transfers import Transfer
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.log.append import append
from sandlot_shared.store.statements import Statement

log = structlog.get_logger()


class Controller(ABC, Generic[R]):
    aggregate: Aggregate[R]

    def __init__(
        self, store: Store, orders: OrderSender, deadlines: Deadlines, placement: PeriodicTask
    ) -> None:
        self._store = store
        self._orders = orders
        self._deadlines = deadlines
        self._placement = placement

    async def step(
        self,
        target: R | str,
        *commands: object,
        resend: bool = False,
        guards: Sequence[Statement] = (),
    ) -> bool:
        """Returns whether anything was recorded. `target` is an id, or a state that was just read.

        An order goes out when this step changes it. `resend` is for when another process may have
        recorded it, or it may have been lost. A report never asks for that, since a worker answers
        a repeated order with a repeated report.
        """
        before = (
            await self.aggregate.load(self._store, target) if isinstance(target, str) else target
        )
        if before is None:  # JetStream can be ahead of a database that was restored.
            log.warning("a message names an unknown resource", target_id=target)
            return False
        state, has_recorded = before, False
        for command in *commands, *await self._due(before, datetime.now(UTC)):
            state, is_new = await self._record(state, command, guards)
            has_recorded |= is_new
        is_freed = self.aggregate.reservation(before) not in (
            None,
            self.aggregate.reservation(state),
        )
        if is_freed or (self.aggregate.demand(state) and (has_recorded or resend)):
            self._placement.nudge()
        await self._act(before, state, resend)
        return has_recorded

    async def sweep(self) -> None:
        """Steps every resource that has a timer due, or an operation that may be overdue."""
        for state in await self._find_due(datetime.now(UTC)):
            with error_boundary(state.id):
                await self.step(state)

    async def resend_transfers(self) -> None:
        """A snapshotter keeps no state, so it is asked again until it answers."""
        for state in await self._find_in_transfer():
            with error_boundary(state.id):
                await self.step(state, resend=True)

    async def _record(
        self, state: R, command: object, guards: Sequence[Statement]
    ) -> tuple[R, bool]:
        with ExitStack() as spans:
            if isinstance(command, Observe | ObserveTransfer) and (active := state.active):
                crash_point(f"scheduler.answered.{active.kind}.{active.stage}")
                trace = command.report.traceparent
                spans.enter_context(
                    telemetry.span("scheduler.record", trace, operation_id=active.id)
                )
            change = await append(
                self._store, self.aggregate, state.id, command, loaded=state, guards=guards
            )
        if types := [event.type for event in change.events]:
            for each in types:
                crash_point(f"scheduler.recorded.{each}")
            log.info("recorded", target_id=state.id, events=types)
        return change.state, bool(types)

    async def _send_transfer(
        self, worker_id: str | None, before: Transfer | None, after: Transfer | None, resend: bool
    ) -> None:
        """Like an order, a transfer goes out when a step changes it, or with `resend`."""
        if worker_id and after and (resend or after != before):
            await self._orders.send_transfer(worker_id, after)

    @abstractmethod
    async def _due(self, state: R, now: datetime) -> list[object]:
        """The commands that the passing of time calls for."""

    @abstractmethod
    async def _act(self, before: R, after: R, resend: bool) -> None:
        """Sends the orders that the state calls for."""

    @abstractmethod
    async def _find_due(self, now: datetime) -> list[R]: ...

    @abstractmethod
    async def _find_in_transfer(self) -> list[R]: ...
