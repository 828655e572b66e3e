"""The controller of templates, which drives the VMs of their builds."""

from datetime import datetime

from sandlot_scheduler.controllers.base import Controller
from sandlot_shared.domain.template.orders import order_for, transfer_for
from sandlot_shared.domain.template.state import Template, options_of
from sandlot_shared.store.projections import templates


class TemplateController(Controller[Template]):
    aggregate = templates.TEMPLATES

    async def _due(self, state: Template, now: datetime) -> list[object]:
        return await self._deadlines.due(state, now)

    async def _act(self, before: Template, after: Template, resend: bool) -> None:
        """If the order that destroys a VM is lost or never sent, `Reconciler` sends another."""
        if (vm := after.vm) is None:
            return
        if (order := order_for(after)) and (resend or vm != before.vm):
            has_env = after.active is not None and bool(options_of(after.active).env_names)
            if refusal := await self._orders.send_order(vm.worker_id, order, has_env):
                await self.step(after, refusal)
        await self._send_transfer(vm.worker_id, transfer_for(before), transfer_for(after), resend)

    async def _find_due(self, now: datetime) -> list[Template]:
        return await templates.due(self._store, now - self._deadlines.shortest)

    async def _find_in_transfer(self) -> list[Template]:
        return await templates.in_transfer(self._store)
