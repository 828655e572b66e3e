"""Takes from sandboxes and builds what their tenant's ceiling no longer allows.

The api checks each request, but a ceiling can be lowered and a host list can change at any time,
also between a request's check and its commit. So this is a sweep, and not a step of those changes.
"""

import time
from typing import NamedTuple

from sandlot_scheduler.controllers.error_boundary import error_boundary
from sandlot_scheduler.controllers.router import Controllers
from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.egress.ceiling import Bounds
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.sandbox.commands import Confine
from sandlot_shared.domain.template.state import options_of
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store import Store
from sandlot_shared.store.config import ceilings, host_lists
from sandlot_shared.store.projections import templates

# Sandboxes without a VM can be very many, so they are read after a change and otherwise this often.
_FULL_PASS_EVERY_S = 60


class _FullPass(NamedTuple):
    bounds: Bounds
    at: float


class CeilingEnforcer:
    def __init__(self, store: Store, controllers: Controllers) -> None:
        self._store = store
        self._controllers = controllers
        self._last: dict[str, _FullPass] = {}

    async def sweep(self) -> None:
        found = await ceilings.load_all(self._store)
        self._last = {key: value for key, value in self._last.items() if key in found}
        if not found:
            return
        lists, now = await host_lists.load(self._store), time.monotonic()
        for tenant_id, ceiling in found.items():
            last = self._last.get(tenant_id)
            with error_boundary(tenant_id):
                if (
                    last
                    and (last.bounds.ceiling, last.bounds.lists) == (ceiling, lists)
                    and now < last.at + _FULL_PASS_EVERY_S
                ):
                    await self._confine_sandboxes(tenant_id, last.bounds, only_placed=True)
                else:
                    bounds = Bounds(ceiling, lists)
                    await self._confine_sandboxes(tenant_id, bounds, only_placed=False)
                    self._last[tenant_id] = _FullPass(bounds, now)
        await self._cancel_builds()

    async def _confine_sandboxes(self, tenant_id: str, bounds: Bounds, only_placed: bool) -> None:
        for network, ports, ids in await ceilings.exposures(self._store, tenant_id, only_placed):
            if (bounds.narrow_network(network), bounds.narrow_ports(ports)) == (network, ports):
                continue
            for sandbox_id in ids:
                operation_id = new_id(Kind.OPERATION, self._store.region)
                command = Confine(operation_id, bounds.narrow_network, bounds.narrow_ports)
                with error_boundary(sandbox_id):
                    await self._controllers.step(sandbox_id, command)

    async def _cancel_builds(self) -> None:
        """A build's policy cannot change while it runs."""
        for template in await templates.building(self._store):
            if last := self._last.get(template.tenant_id):
                for build in template.operations:
                    try:
                        last.bounds.check_network(options_of(build).network, "network.")
                    except RequestError as refusal:
                        cancel = Cancel(build.id, Failure(Cause.CANCELED, refusal.message))
                        with error_boundary(template.id):
                            await self._controllers.step(template.id, cancel)
