"""The controller of batches. A batch gives no orders: `Forker` creates its children."""

from datetime import datetime

from sandlot_scheduler.controllers.base import Controller
from sandlot_scheduler.controllers.deadlines import Deadlines
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_shared.domain.batch import Batch
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.projections import batches


class BatchController(Controller[Batch]):
    aggregate = batches.BATCHES

    def __init__(
        self,
        store: Store,
        orders: OrderSender,
        deadlines: Deadlines,
        placement: PeriodicTask,
        forks: PeriodicTask,
    ) -> None:
        super().__init__(store, orders, deadlines, placement)
        self._forks = forks

    async def _due(self, state: Batch, now: datetime) -> list[object]:
        """It needs no deadline, since each child's create has one."""
        return []

    async def _act(self, before: Batch, after: Batch, resend: bool) -> None:
        self._forks.nudge()

    async def _find_due(self, now: datetime) -> list[Batch]:
        return []

    async def _find_in_transfer(self) -> list[Batch]:
        return []
