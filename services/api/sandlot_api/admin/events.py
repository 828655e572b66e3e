"""The operators' history: tenants, quotas, keys, workers and host lists."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from litestar import Response, get

from sandlot_api.admin.operator import authenticate, operator_of
from sandlot_api.http import cursors, sse
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.inputs import LastEventId, Limit
from sandlot_api.routes.events import Actor, Types
from sandlot_api.usecases import feeds
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter, Place, cloud_event
from sandlot_shared.store.log.audit import OPERATOR

_BATCH = 500
# An idle stream checks this often that its key still works.
_KEY_CHECK_S = 5


@get("/events")
async def list_operator_events(
    request: HttpRequest,
    actor: Actor = None,
    type: Types = None,
    cursor: str | None = None,
    limit: Limit = 100,
    last_event_id: LastEventId = None,
) -> Response[wire.Page[wire.CloudEvent]]:
    """Oldest first. With `Accept: text/event-stream`, the history and then the live events."""
    store = operator_of(request).store
    wanted = Filter(actor=actor, types=tuple(type or ())).checked()
    after = cursors.event_place(store.region, last_event_id or cursor)
    # A stream reads once before it starts too, so that a bad cursor still gets an error status.
    scan = await feeds.read(store, OPERATOR, wanted, after, limit, wire.MAX_PAGE_BYTES)
    if sse.wanted(request):
        return sse.respond(_follow(request, wanted, after))
    page = cursors.fit_page(cloud_event(e, store.region, scan.reached.horizon) for e in scan.events)
    has_more = scan.has_more or len(page) < len(scan.events)
    return Response(wire.Page(page, page[-1].cursor if has_more else None))


async def _follow(
    request: HttpRequest, wanted: Filter, after: Place
) -> AsyncGenerator[bytes, None]:
    operator = operator_of(request)
    with operator.event_waiters.watch(OPERATOR) as waiter:
        while True:
            waiter.clear()
            scan = await feeds.read(operator.store, OPERATOR, wanted, after, _BATCH)
            # The check comes after the read, so a key sees nothing from after its revocation.
            await authenticate(request)
            after = scan.reached
            for stored in scan.events:
                event = cloud_event(stored, operator.store.region, after.horizon)
                yield sse.frame(event.type, event, event.cursor)
            if not scan.has_more:
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter.wait(), _KEY_CHECK_S)


ROUTES = [list_operator_events]
