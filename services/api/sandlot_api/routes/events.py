"""History: as pages and as a stream."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from litestar import Response, get
from litestar.params import Parameter

from sandlot_api.http import cursors, inputs, sse
from sandlot_api.http.caller import Caller, HttpRequest, authenticate, caller_of, key_of
from sandlot_api.http.inputs import LastEventId, Limit, MetadataFilter, Regions, Wait
from sandlot_api.http.scopes import READ
from sandlot_api.regions import following
from sandlot_api.regions.fanout import RegionFanout
from sandlot_api.usecases import feeds, withholding
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter, Place, StoredEvent, cloud_event, cursor_at
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import operations

Types = Annotated[
    list[str] | None, Parameter(description="A type, or a family such as `command.*`; any matches.")
]
TargetId = Annotated[
    str | None,
    Parameter(max_length=64, description="The id of a sandbox, a snapshot or a template."),
]
Actor = Annotated[str | None, Parameter(max_length=64, description="The id of a key.")]
Moment = Annotated[str | None, Parameter(description="A date, or a time as in RFC 3339.")]


@get("/events", opt=READ)
async def list_events(
    request: HttpRequest,
    sandbox_id: str | None = None,
    target_id: TargetId = None,
    operation_id: str | None = None,
    actor: Actor = None,
    type: Types = None,
    metadata: MetadataFilter = None,
    order: Literal["oldest", "newest"] = "oldest",
    cursor: str | None = None,
    limit: Limit = 100,
    regions: Regions = None,
    wait: Wait = None,
    last_event_id: LastEventId = None,
) -> Response[wire.Page[wire.CloudEvent]]:
    """Oldest first. With `Accept: text/event-stream`, the history and then the live events.

    With `wait`, a page that would be empty is held until it has an event. With `order=newest`,
    pages go back from the end of the history, or from `cursor`.
    """
    caller, cursor = caller_of(request), last_event_id or cursor
    if order == "newest" and (regions or wait or sse.wanted(request)):
        raise inputs.invalid("order", "newest does not go with regions, wait or a stream")
    if regions:
        if sandbox_id or target_id or operation_id or wait:
            raise inputs.invalid(
                "regions", "does not go with sandbox_id, target_id, operation_id or wait"
            )
        span = await RegionFanout.over(request, regions, cursor)
        if sse.wanted(request):
            return sse.respond(span.follow())
        return Response(await span.events(limit))
    inputs.check_target_id(target_id)
    operated_on = None
    if operation_id is not None:
        operated_on = (
            await operations.load(caller.store, caller.tenant_id, operation_id)
        ).target_id
    wanted = Filter(
        sandbox_id=(await caller.sandbox(sandbox_id)).id if sandbox_id is not None else None,
        target_id=target_id,
        operation_id=operation_id,
        actor=actor,
        types=tuple(type or ()),
        metadata=inputs.parse_metadata_filter(metadata),
    ).checked()
    after = await following.place_of(caller.store, wanted.sandbox or operated_on, cursor)
    if order == "newest":
        return Response(await _page_back(caller, wanted, after.position if cursor else None, limit))
    if not sse.wanted(request):
        return Response(await _page(caller, wanted, after, limit, wait))
    # Read once before the stream starts, so that a bad cursor still gets an error status.
    await feeds.read(caller.store, caller.tenant_id, wanted, after, 1)
    check_key, key = partial(authenticate, request), key_of(request)
    frames = request.app.state.feeds.follow(
        caller.tenant_id, key, caller.may_see_inside, wanted, after, check_key
    )
    return sse.respond(following.across_regions(request, frames) if wanted.sandbox else frames)


async def _page(
    caller: Caller, wanted: Filter, after: Place, limit: int, wait_s: float | None
) -> wire.Page[wire.CloudEvent]:
    backend, region = caller.backend, caller.store.region
    read = partial(feeds.read, caller.store, caller.tenant_id, wanted)
    deadline = asyncio.get_running_loop().time() + (wait_s or 0)
    topic = wanted.sandbox_id or wanted.target_id or caller.tenant_id
    with backend.event_waiters.watch(topic) as waiter:
        scan = await read(after, limit, wire.MAX_PAGE_BYTES)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while wait_s and not scan.events:
                    await waiter.wait()
                    # One event wakes all of a tenant's polls. They take turns to read, or they
                    # would use up the database's connections.
                    async with backend.history_turns[caller.tenant_id]:
                        waiter.clear()
                        scan = await read(scan.reached, limit, wire.MAX_PAGE_BYTES)
    found = (cloud_event(each, region, scan.reached.horizon) for each in scan.events)
    page = cursors.fit_page(found if caller.may_see_inside else map(withholding.event, found))
    if wait_s and not page:
        return wire.Page([], cursor_at(region, scan.reached))
    has_more = scan.has_more or len(page) < len(scan.events)
    return wire.Page(page, page[-1].cursor if has_more else None)


async def _page_back(
    caller: Caller, wanted: Filter, before: int | None, limit: int
) -> wire.Page[wire.CloudEvent]:
    def shown(stored: StoredEvent) -> wire.CloudEvent:
        event = cloud_event(stored, caller.store.region)
        return event if caller.may_see_inside else withholding.event(event)

    found = await history.scan_back(
        caller.store, caller.tenant_id, wanted, before, limit=limit, max_bytes=wire.MAX_PAGE_BYTES
    )
    page = cursors.page(caller.store.region, found, limit, lambda last: last.position, shown)
    # An imported event's cursor is its own region's.
    return wire.Page(page.items, page.items[-1].cursor if page.next_cursor else None)


@get("/events/cursor", opt=READ)
async def get_cursor(request: HttpRequest, regions: Regions = None) -> wire.Cursor:
    """The end of the history so far, from which to follow only what is new."""
    if regions:
        return await (await RegionFanout.over(request, regions)).end_of_history()
    store = caller_of(request).store
    return wire.Cursor(cursor_at(store.region, await history.newest(store)))


ROUTES = [list_events, get_cursor]
