"""Webhooks. The scheduler delivers to them."""

import asyncio
from contextlib import suppress

from litestar import delete, get, post, put

from sandlot_api import cursors, feeds, inputs
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Limit
from sandlot_api.openapi import takes
from sandlot_shared import wire
from sandlot_shared.store import webhooks
from sandlot_shared.subscriptions import Filter
from sandlot_shared.webhooks import destinations, key_of, parse_url

_LOOKUP_S = 3


@put("/webhooks/{name:str}", operation_class=takes(wire.PutWebhook))
async def put_webhook(request: HttpRequest, name: str) -> wire.WebhookInfo:
    """A new one gets what happens from now on. One that exists goes on from its place, at once."""
    caller = caller_of(request)
    backend, body = caller.backend, await inputs.read_body(request, wire.PutWebhook)
    inputs.check_name("the webhook's name", name)
    if body.secret is not None:
        key_of(body.secret)
    sandbox_id = (await caller.sandbox(body.sandbox_id)).id if body.sandbox_id else None
    wanted = Filter(
        sandbox_id=sandbox_id, types=tuple(body.types), metadata=body.metadata
    ).checked()
    # For the caller's sake. The check that counts is made before each delivery.
    with suppress(TimeoutError):
        await asyncio.wait_for(destinations(parse_url(body.url), backend.webhook_ranges), _LOOKUP_S)
    return await webhooks.put(
        caller.store, backend.encryption_key, caller.tenant_id, name, body.url, wanted, body.secret
    )


@get("/webhooks")
async def list_webhooks(request: HttpRequest) -> wire.Page[wire.WebhookInfo]:
    caller = caller_of(request)
    return wire.Page(await webhooks.describe_all(caller.store, caller.tenant_id), None)


@get("/webhooks/{name:str}")
async def get_webhook(request: HttpRequest, name: str) -> wire.WebhookInfo:
    caller = caller_of(request)
    return await webhooks.describe(caller.store, caller.tenant_id, name)


@delete("/webhooks/{name:str}")
async def delete_webhook(request: HttpRequest, name: str) -> None:
    caller = caller_of(request)
    await webhooks.erase(caller.store, caller.tenant_id, name)


@get("/webhooks/{name:str}/deliveries")
async def list_deliveries(
    request: HttpRequest, name: str, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.Delivery]:
    """Newest first."""
    caller = caller_of(request)
    region = caller.store.region
    before = cursors.number(region, cursor)
    found = await webhooks.deliveries(caller.store, caller.tenant_id, name, before, limit + 1)
    more = cursors.encode(region, found[limit - 1][0]) if found[limit:] else None
    return wire.Page([delivery for _, delivery in found[:limit]], more)


@post("/webhooks/{name:str}/replay", status_code=200, operation_class=takes(wire.ReplayWebhook))
async def replay_webhook(
    request: HttpRequest, name: str, idempotency_key: IdempotencyKey = None
) -> wire.WebhookInfo:
    """Goes on after the cursor, which may also lie ahead."""
    caller, body = caller_of(request), await inputs.read_body(request, wire.ReplayWebhook)
    store, tenant_id = caller.store, caller.tenant_id
    place = cursors.event_place(store.region, body.cursor)
    types = (await webhooks.describe(store, tenant_id, name)).types
    scan = await feeds.read(store, tenant_id, Filter(types=tuple(types)), place, 1)
    place = place._replace(horizon=scan.reached.horizon)
    once = idempotency_key and caller.fingerprint(idempotency_key, body)
    return await webhooks.replay(store, tenant_id, name, place, once)


ROUTES = [put_webhook, list_webhooks, get_webhook, delete_webhook, list_deliveries, replay_webhook]
