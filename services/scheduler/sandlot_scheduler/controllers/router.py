"""Hands each message to the controller of the resource that it concerns."""

from typing import Any

from sandlot_scheduler.controllers.base import Controller
from sandlot_scheduler.controllers.batches import BatchController
from sandlot_scheduler.controllers.deadlines import Deadlines
from sandlot_scheduler.controllers.forks import Forker
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_scheduler.controllers.placement import Placer
from sandlot_scheduler.controllers.replicas import ReplicaController
from sandlot_scheduler.controllers.sandboxes import SandboxController
from sandlot_scheduler.controllers.snapshots import SnapshotController
from sandlot_scheduler.controllers.templates import TemplateController
from sandlot_shared.domain.commands import Observe, ObserveTransfer
from sandlot_shared.domain.events import OperationRequested, Recorded
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.projections import templates

# Timers fire at most this late, and a lost message delays its work by no more than this.
TICK_S = 1.0
SLOW_TICK_S = 2.0


class Controllers:
    def __init__(
        self, store: Store, orders: OrderSender, deadlines: Deadlines, encryption_key: bytes
    ) -> None:
        self._store = store
        self._deadlines = deadlines
        self._placement = placement = PeriodicTask(
            "placement", Placer(store, self.step).place_waiting, TICK_S
        )
        forks = PeriodicTask("forks", Forker(store, self.step, encryption_key).advance, SLOW_TICK_S)
        self.sandboxes = SandboxController(store, orders, deadlines, placement, forks)
        self.templates = TemplateController(store, orders, deadlines, placement)
        snapshots = SnapshotController(store, orders, deadlines, placement)
        batches = BatchController(store, orders, deadlines, placement, forks)
        replicas = ReplicaController(store, orders, deadlines, placement)
        self._all: tuple[Controller[Any], ...] = (
            self.sandboxes,
            self.templates,
            batches,
            snapshots,
            replicas,
        )
        self._by_kind: dict[str, Controller[Any]] = {e.aggregate.kind: e for e in self._all}
        self._by_kind[Kind.FILE_SERVER] = self.sandboxes
        self.tasks = [
            placement,
            forks,
            PeriodicTask("timers", self._sweep, TICK_S),
            PeriodicTask("transfers", self._resend_transfers, SLOW_TICK_S),
        ]

    async def step(self, target_id: str, *commands: object, resend: bool = False) -> bool:
        controller = self._by_kind.get(kind_of(target_id))
        return controller is not None and await controller.step(target_id, *commands, resend=resend)

    async def on_event(self, _subject: str, recorded: Recorded) -> None:
        """An operation was requested or canceled. The event only says where to look."""
        if isinstance(recorded.event, OperationRequested) and recorded.event.kind == "create":
            self._placement.nudge()  # Its first step is its placement.
        else:
            await self.step(recorded.stream_id, resend=True)

    async def on_report(self, command: Observe | ObserveTransfer) -> None:
        report = command.report
        target_id: str | None = report.sandbox_id
        if kind_of(report.sandbox_id) == Kind.BUILD_VM:
            target_id = await templates.id_of_build_vm(self._store, report.sandbox_id)
        if target_id:
            await self.step(target_id, command)

    async def _sweep(self) -> None:
        try:
            for controller in self._all:
                await controller.sweep()
        except Exception:
            self._deadlines.allow_catching_up()
            raise

    async def _resend_transfers(self) -> None:
        for controller in self._all:
            await controller.resend_transfers()
