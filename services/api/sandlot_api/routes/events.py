"""History: as pages, as a stream, and added up."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated

from litestar import Response, get
from litestar.params import Parameter

from sandlot_api import cursors, feeds, inputs, sse
from sandlot_api.caller import Caller, HttpRequest, authenticate, caller_of, key_of
from sandlot_api.inputs import LastEventId, Limit, MetadataFilter, Regions, Wait
from sandlot_api.regions.spanning import Span
from sandlot_shared import wire
from sandlot_shared.store import history, replay, sandboxes
from sandlot_shared.subscriptions import Filter, Place, cloud_event, cursor_at

Types = Annotated[
    list[str] | None, Parameter(description="A type, or a family such as `command.*`; any matches.")
]
Moment = Annotated[str | None, Parameter(description="A date, or a time as in RFC 3339.")]


@get("/events")
async def list_events(
    request: HttpRequest,
    sandbox_id: str | None = None,
    operation_id: str | None = None,
    type: Types = None,
    metadata: MetadataFilter = None,
    cursor: str | None = None,
    limit: Limit = 100,
    regions: Regions = None,
    wait: Wait = None,
    last_event_id: LastEventId = None,
) -> Response[wire.Page[wire.CloudEvent]]:
    """Oldest first. With `Accept: text/event-stream`, the history and then the live events.

    With `wait`, a page that would be empty is held until it has an event.
    """
    caller, cursor = caller_of(request), last_event_id or cursor
    if regions:
        if sandbox_id or operation_id or wait:
            raise inputs.invalid("regions", "does not go with sandbox_id, operation_id or wait")
        span = Span(request, regions, cursor)
        if sse.wanted(request):
            return sse.respond(span.follow())
        return Response(await span.events(limit))
    stream_id = (await caller.sandbox(sandbox_id)).id if sandbox_id is not None else None
    if operation_id is not None:
        operation = await sandboxes.operation(caller.store, caller.tenant_id, operation_id)
        stream_id = stream_id or operation.sandbox_id
    wanted = Filter(
        sandbox_id=stream_id,
        operation_id=operation_id,
        types=tuple(type or ()),
        metadata=inputs.parse_metadata_filter(metadata),
    ).checked()
    after = cursors.event_place(caller.store.region, cursor)
    if not sse.wanted(request):
        return Response(await _page(caller, wanted, after, limit, wait))
    # While a refusal can still be the answer's status.
    await feeds.read(caller.store, caller.tenant_id, wanted, after, 1)
    check_key, key = partial(authenticate, request), key_of(request)
    return sse.respond(
        request.app.state.feeds.follow(caller.tenant_id, key, wanted, after, check_key)
    )


async def _page(
    caller: Caller, wanted: Filter, after: Place, limit: int, wait_s: float | None
) -> wire.Page[wire.CloudEvent]:
    read = partial(feeds.read, caller.store, caller.tenant_id, wanted, limit=limit + 1)
    with caller.backend.notices.watch(wanted.sandbox_id or caller.tenant_id) as noticed:
        deadline, scan = asyncio.get_running_loop().time() + (wait_s or 0), await read(after)
        with suppress(TimeoutError):
            while wait_s and not scan.events:
                async with asyncio.timeout_at(deadline):
                    await noticed.wait()
                noticed.clear()
                scan = await read(scan.reached)
    page = [cloud_event(e, caller.store.region, scan.reached.horizon) for e in scan.events[:limit]]
    if wait_s and not page:
        return wire.Page([], cursor_at(caller.store.region, scan.reached))
    return wire.Page(page, page[-1].cursor if scan.events[limit:] else None)


@get("/events/cursor")
async def get_cursor(request: HttpRequest) -> wire.Cursor:
    """The end of the history so far, from which to follow only what is new."""
    store = caller_of(request).store
    return wire.Cursor(cursor_at(store.region, await history.newest(store)))


@get("/usage")
async def get_usage(request: HttpRequest, since: Moment = None, until: Moment = None) -> wire.Usage:
    """The tenant's, in this region. By default from the start of the month, in UTC, until now."""
    caller = caller_of(request)
    period = replay.period(since, until, datetime.now(UTC))
    # Each holds one of the database's connections for long.
    async with caller.backend.usage_turns[caller.tenant_id], caller.backend.usage_reports:
        return await replay.usage(caller.store, caller.tenant_id, *period)


ROUTES = [list_events, get_cursor, get_usage]
