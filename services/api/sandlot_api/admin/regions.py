"""The other regions: moving sandboxes to one, and declaring one lost."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import httpx
from litestar import get, post

from sandlot_api.admin.operator import operator_of
from sandlot_api.admin.workers import placement_of
from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import Backend, Caller, HttpRequest
from sandlot_api.http.inputs import Limit, Wait
from sandlot_api.http.open_requests import open_request_of
from sandlot_api.http.openapi import takes
from sandlot_api.regions import keeping, moving
from sandlot_api.regions.fence import QUIET_S
from sandlot_api.usecases import operations
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import replicas, sandboxes
from sandlot_shared.store.state import ownership

_PROBE_S = 5
_CHECK_EVERY_S = 0.25


@get("/regions")
async def list_peer_regions(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.PeerRegion]:
    """Lists the other regions, with the number of replicas that this one keeps for each."""
    backend = _backend_of(request)
    peers, lost = backend.peers, await ownership.lost_regions(backend.store)
    kept = await replicas.count_by_region(backend.store)
    items = [
        wire.PeerRegion(
            name=each,
            reachable=each in peers.reachable,
            lost=each in lost,
            replicas=kept.get(each, 0),
        )
        for each in peers.others
        if each > cursors.name_place(peers.region, cursor)
    ]
    return cursors.page(peers.region, items, limit, lambda last: last.name)


@post("/regions/{region:str}/lost", status_code=200, operation_class=takes(wire.DeclareLost))
async def declare_region_lost(request: HttpRequest, region: str) -> wire.Takeover:
    """Takes over the sandboxes whose replicas are here, once that region has been silent for 12 s.

    The declaration holds until that region is heard again.
    """
    backend, body = _backend_of(request), await inputs.read_body(request, wire.DeclareLost)
    store = backend.store
    if region not in backend.peers.others:
        known = ", ".join(backend.peers.others) or "none"
        raise RequestError(Code.NOT_FOUND, f"there is no other region {region}; there is {known}")
    count = (await replicas.count_by_region(store)).get(region, 0)
    if region not in await ownership.lost_regions(store):
        if not body.force:
            await _require_closed(backend, region)
        await ownership.suspect(store, region)
        is_silent = await _stays_silent(backend, region)
        if not (
            is_silent and await ownership.mark_lost(store, region, operator_of(request).key_id)
        ):
            raise RequestError(Code.WRONG_STATE, f"the region {region} is answering")
    backend.fence.lost.add(region)
    await keeping.take_over(backend, region)
    return wire.Takeover(replicas=count)


@get("/sandboxes")
async def list_all_sandboxes(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.SandboxPlacement]:
    """Lists every tenant's sandboxes in this region that are not deleted, by id."""
    store = operator_of(request).store
    found = await sandboxes.of_all_tenants(
        store, cursors.name_place(store.region, cursor), limit + 1
    )
    return cursors.page(store.region, found, limit, lambda last: last.id, placement_of)


@post("/sandboxes/{sandbox_id:str}/move", status_code=202, operation_class=takes(wire.MoveSandbox))
async def evacuate_sandbox(
    request: HttpRequest, sandbox_id: str, wait: Wait = None
) -> operations.Accepted:
    """Moves any tenant's sandbox, whatever its quota there. A repeat finds the same move."""
    backend, body = _backend_of(request), await inputs.read_body(request, wire.MoveSandbox)
    sandbox = await sandboxes.load(backend.store, sandbox_id)
    opened, key_id = open_request_of(request.scope), operator_of(request).key_id
    caller = Caller(backend, sandbox.tenant_id, opened, key_id)
    if under_way := next((each for each in sandbox.operations if each.kind == "move"), None):
        move = operations.get(caller, under_way.id, wait)
    else:
        intent = await moving.plan(caller, sandbox_id, body.region, "drain")
        move = operations.submit(caller, intent, wait)
    return operations.accepted(await moving.until_woken(caller, move, wait), wait)


def _backend_of(request: HttpRequest) -> Backend:
    backend: Any = request.app.state.get("backend")
    if not isinstance(backend, Backend):
        raise RequestError(Code.WRONG_STATE, "only a running api can talk to other regions")
    return backend


async def _require_closed(backend: Backend, region: str) -> None:
    """A region that has lost only its link to this one goes on serving its clients."""
    url = backend.peers.urls[region]
    # It sends nothing and trusts nothing, so the certificate need not be checked.
    async with httpx.AsyncClient(timeout=_PROBE_S, verify=False, trust_env=False) as http:
        with suppress(httpx.HTTPError):
            if (await http.get(f"{url}/healthz")).is_success:
                raise RequestError(
                    Code.WRONG_STATE,
                    f"the region {region} still answers at {url}, so its sandboxes could run in "
                    "two regions; stop it first, or use force",
                )


async def _stays_silent(backend: Backend, region: str) -> bool:
    since = time.monotonic()
    while not backend.fence.was_heard_since(region, since):
        if time.monotonic() > since + QUIET_S:
            return True
        await asyncio.sleep(_CHECK_EVERY_S)
    return False


ROUTES = [list_peer_regions, declare_region_lost, list_all_sandboxes, evacuate_sandbox]
