"""Manages webhooks. The scheduler makes the deliveries."""

import asyncio
from contextlib import suppress
from operator import itemgetter

from litestar import delete, get, post, put

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import MANAGE
from sandlot_api.usecases import feeds
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.protocol.webhooks import destinations, key_of, parse_url
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import webhooks

_LOOKUP_S = 3


@put("/webhooks/{name:str}", opt=MANAGE, operation_class=takes(wire.PutWebhook))
async def put_webhook(request: HttpRequest, name: str) -> wire.WebhookInfo:
    """Creates or updates a webhook, in every region.

    A new one gets events from now on. An existing one resumes from its cursor at once.
    """
    caller = caller_of(request)
    backend, body = caller.backend, await inputs.read_body(request, wire.PutWebhook)
    inputs.check_name("the webhook's name", name)
    if body.secret is not None:
        key_of(body.secret)
    sandbox_id = body.sandbox_id
    if sandbox_id and region_of(sandbox_id, Kind.SANDBOX) not in backend.peers.others:
        sandbox_id = (await caller.sandbox(sandbox_id)).id
    wanted = Filter(
        sandbox_id=sandbox_id, actor=body.actor, types=tuple(body.types), metadata=body.metadata
    ).checked()
    # This check only gives the caller an early error. The scheduler checks again before each
    # delivery.
    with suppress(TimeoutError):
        await asyncio.wait_for(destinations(parse_url(body.url), backend.webhook_ranges), _LOOKUP_S)
    stored = await webhooks.put(
        caller.store,
        backend.encryption_key,
        caller.tenant_id,
        name,
        body.url,
        wanted,
        body.secret,
        caller.key_id,
    )
    await backend.config_sync.announce(caller.tenant_id)
    return stored


@get("/webhooks", opt=MANAGE)
async def list_webhooks(
    request: HttpRequest, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.WebhookInfo]:
    """Lists the webhooks by name."""
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, cursor)
    found = await webhooks.describe_all(caller.store, caller.tenant_id)
    found = sorted((each for each in found if each.name > after), key=lambda each: each.name)
    return cursors.page_by_name(caller.store.region, found, limit)


@get("/webhooks/{name:str}", opt=MANAGE)
async def get_webhook(request: HttpRequest, name: str) -> wire.WebhookInfo:
    caller = caller_of(request)
    return await webhooks.describe(caller.store, caller.tenant_id, name)


@delete("/webhooks/{name:str}", opt=MANAGE)
async def delete_webhook(request: HttpRequest, name: str) -> None:
    caller = caller_of(request)
    await webhooks.erase(caller.store, caller.tenant_id, name, caller.key_id)
    await caller.backend.config_sync.announce(caller.tenant_id)


@get("/webhooks/{name:str}/deliveries", opt=MANAGE)
async def list_deliveries(
    request: HttpRequest, name: str, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.Delivery]:
    """Lists the webhook's deliveries, newest first."""
    caller = caller_of(request)
    region = caller.store.region
    before = cursors.number(region, cursor)
    found = await webhooks.deliveries(caller.store, caller.tenant_id, name, before, limit + 1)
    return cursors.page(region, found, limit, itemgetter(0), itemgetter(1))


@post(
    "/webhooks/{name:str}/replay",
    opt=MANAGE,
    status_code=200,
    operation_class=takes(wire.ReplayWebhook),
)
async def replay_webhook(
    request: HttpRequest, name: str, idempotency_key: IdempotencyKey = None
) -> wire.WebhookInfo:
    """Moves the webhook to the cursor, backwards or forwards, and delivers the events after it."""
    caller, body = caller_of(request), await inputs.read_body(request, wire.ReplayWebhook)
    store, tenant_id = caller.store, caller.tenant_id
    place = cursors.event_place(store.region, body.cursor)
    types = (await webhooks.describe(store, tenant_id, name)).types
    scan = await feeds.read(store, tenant_id, Filter(types=tuple(types)), place, 1)
    place = place._replace(horizon=scan.reached.horizon)
    once = idempotency_key and caller.fingerprint(idempotency_key, body)
    return await webhooks.replay(store, tenant_id, name, place, once, caller.key_id)


ROUTES = [put_webhook, list_webhooks, get_webhook, delete_webhook, list_deliveries, replay_webhook]
