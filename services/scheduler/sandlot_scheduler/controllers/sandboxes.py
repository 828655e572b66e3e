"""The controller of sandboxes."""

from datetime import datetime

from sandlot_scheduler.controllers.base import Controller
from sandlot_scheduler.controllers.deadlines import Deadlines
from sandlot_scheduler.controllers.orders import OrderSender
from sandlot_shared.domain.commands import Tick
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.orders import order_for, transfer_for
from sandlot_shared.domain.sandbox.timers import due_at
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.projections import sandboxes


class SandboxController(Controller[Sandbox]):
    aggregate = sandboxes.SANDBOXES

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

    async def _due(self, state: Sandbox, now: datetime) -> list[object]:
        commands = await self._deadlines.due(state, now)
        if (timer_at := due_at(state)) and timer_at <= now:
            commands.append(Tick(new_id(Kind.OPERATION, self._store.region)))
        return commands

    async def _act(self, before: Sandbox, after: Sandbox, resend: bool) -> None:
        is_new = (before.epoch, before.goal_version) != (after.epoch, after.goal_version)
        if after.worker_id and (order := order_for(after)) and (is_new or resend):
            has_env = bool(after.spec.env_names)
            if refusal := await self._orders.send_order(after.worker_id, order, has_env):
                await self.step(after, refusal)
        transfers = transfer_for(before), transfer_for(after)
        await self._send_transfer(after.transfers_on, *transfers, resend)
        waits_for_children = after.active is not None and after.active.stage == "children"
        is_finished_child = before.state == "creating" != after.state and (
            after.spec.parent_id or any(e.options.reason == "batch" for e in before.operations)
        )
        if waits_for_children or is_finished_child:
            self._forks.nudge()

    async def _find_due(self, now: datetime) -> list[Sandbox]:
        return await sandboxes.due(self._store, now, now - self._deadlines.shortest)

    async def _find_in_transfer(self) -> list[Sandbox]:
        return await sandboxes.at_stage(self._store, "store", "fetch")
