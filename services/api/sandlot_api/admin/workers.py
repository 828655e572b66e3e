"""Workers, and where sandboxes are."""

import msgspec
from litestar import delete, get, post

from sandlot_api.admin.operator import operator_of
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import Limit
from sandlot_shared.domain.placement import Worker
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.settings import WorkerId
from sandlot_shared.store.config import revocations
from sandlot_shared.store.projections import sandboxes, templates
from sandlot_shared.store.state import workers


@get("/workers")
async def list_fleet(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[Worker]:
    """Lists the workers by id, silent ones too, with what is reserved on each."""
    store = operator_of(request).store
    after = cursors.name_place(store.region, cursor)
    found = sorted((e for e in await workers.list_workers(store) if e.id > after), key=_id_of)
    return cursors.page(store.region, found, limit, _id_of)


@post("/workers/{worker_id:str}/drain", status_code=204)
async def drain_worker(request: HttpRequest, worker_id: str) -> None:
    """Starts to move its sandboxes to other workers. Builds that run there go on to their end."""
    operator = operator_of(request)
    await workers.set_draining(operator.store, worker_id, True, operator.key_id)


@post("/workers/{worker_id:str}/undrain", status_code=204)
async def undrain_worker(request: HttpRequest, worker_id: str) -> None:
    """Lets it take sandboxes again."""
    operator = operator_of(request)
    await workers.set_draining(operator.store, worker_id, False, operator.key_id)


@post("/workers/{worker_id:str}/revoke", status_code=204)
async def revoke_worker(request: HttpRequest, worker_id: str) -> None:
    """Shuts a worker out for good, whether or not it has joined. Its sandboxes are then lost."""
    operator = operator_of(request)
    try:
        msgspec.convert(worker_id, WorkerId)
    except msgspec.ValidationError:
        raise inputs.invalid(
            "worker_id", "is 1 to 63 lower-case letters, digits and dashes"
        ) from None
    await revocations.revoke_worker(operator.store, worker_id, operator.key_id)


@delete("/workers/{worker_id:str}")
async def forget_worker(request: HttpRequest, worker_id: str) -> None:
    """Takes a worker that is silent and empty off the list, and revokes it."""
    operator = operator_of(request)
    await workers.remove(operator.store, worker_id, operator.key_id)


@get("/workers/{worker_id:str}/sandboxes")
async def list_placements(
    request: HttpRequest, worker_id: str, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.SandboxPlacement]:
    """Lists the sandboxes that have a VM on it, oldest first."""
    operator = operator_of(request)
    await workers.require_known(operator.store, worker_id)
    found = await sandboxes.reserved_on(operator.store, worker_id)
    page = operator.page(found, cursor, limit)
    return wire.Page([placement_of(each) for each in page.items], page.next_cursor)


@get("/workers/{worker_id:str}/builds")
async def list_worker_builds(
    request: HttpRequest, worker_id: str, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.BuildPlacement]:
    """Lists the builds that have a VM on it, oldest first."""
    operator = operator_of(request)
    await workers.require_known(operator.store, worker_id)
    found = (
        wire.BuildPlacement(
            id=each.operations[0].id,
            tenant_id=each.tenant_id,
            template=each.name,
            created_at=each.operations[0].requested_at,
        )
        for each in await templates.reserved_on(operator.store, worker_id)
    )
    return operator.page(found, cursor, limit)


@get("/sandboxes/{sandbox_id:str}")
async def get_placement(request: HttpRequest, sandbox_id: str) -> wire.SandboxPlacement:
    return placement_of(await sandboxes.load(operator_of(request).store, sandbox_id))


def _id_of(worker: Worker) -> str:
    return worker.id


def placement_of(sandbox: Sandbox) -> wire.SandboxPlacement:
    return wire.SandboxPlacement(
        id=sandbox.id,
        tenant_id=sandbox.tenant_id,
        state=sandbox.state,
        worker_id=sandbox.reserved_on,
        is_moving=sandbox.active is not None and sandbox.active.is_rescue,
        is_waiting=sandbox.waiting is not None,
        failure=sandbox.failure.message if sandbox.failure else None,
    )


ROUTES = [
    list_fleet,
    drain_worker,
    undrain_worker,
    revoke_worker,
    forget_worker,
    list_placements,
    list_worker_builds,
    get_placement,
]
