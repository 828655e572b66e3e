"""History, as pages or as a stream."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import get_args

import msgspec
from litestar import Response, get

from sandlot_api import cursors, inputs, sse
from sandlot_api.caller import HttpRequest, authenticate, caller_of
from sandlot_api.inputs import LastEventId, Limit, Regions, Wait
from sandlot_api.regions.spanning import Span
from sandlot_shared import wire
from sandlot_shared.events import SCHEMA_VERSION, Activity, Event, Recorded
from sandlot_shared.store import history, sandboxes

_TYPES = sorted(kind.__struct_config__.tag for kind in get_args(Event | Activity))
_STREAM_BATCH = 500


@get("/events")
async def list_events(
    request: HttpRequest,
    sandbox_id: str | None = None,
    operation_id: str | None = None,
    type: str | None = None,
    cursor: str | None = None,
    limit: Limit = 100,
    regions: Regions = None,
    wait: Wait = None,
    last_event_id: LastEventId = None,
) -> Response[wire.Page[wire.CloudEvent]]:
    """Oldest first. With `Accept: text/event-stream`, the history and then the live events.

    With `wait`, a page that would be empty is held until it has an event.
    """
    caller = caller_of(request)
    region = caller.store.region
    if type is not None and type not in _TYPES:
        raise inputs.invalid("type", f"must be one of {', '.join(_TYPES)}")
    if regions:
        if sandbox_id or operation_id or wait:
            raise inputs.invalid("regions", "does not go with sandbox_id, operation_id or wait")
        span = Span(request, regions, last_event_id or cursor)
        return (
            sse.respond(span.follow())
            if sse.wanted(request)
            else Response(await span.events(limit))
        )
    stream_id = (await caller.sandbox(sandbox_id)).id if sandbox_id is not None else None
    if operation_id is not None:
        operation = await sandboxes.operation(caller.store, caller.tenant_id, operation_id)
        stream_id = stream_id or operation.sandbox_id
    read = partial(
        history.read,
        caller.store,
        caller.tenant_id,
        stream_id=stream_id,
        operation_id=operation_id,
        type=type,
    )
    after = cursors.event_position(region, last_event_id or cursor)
    if sse.wanted(request):
        return sse.respond(_follow(request, stream_id or caller.tenant_id, read, after))
    with caller.backend.notices.watch(stream_id or caller.tenant_id) as noticed:
        deadline = asyncio.get_running_loop().time() + (wait or 0)
        found = []
        with suppress(TimeoutError):
            while not (found := await read(after=after, limit=limit + 1)) and wait:
                async with asyncio.timeout_at(deadline):
                    await noticed.wait()
                noticed.clear()
    page = [_cloud_event(recorded, region) for recorded in found[:limit]]
    return Response(wire.Page(page, page[-1].cursor if found[limit:] else None))


async def _follow(
    request: HttpRequest, topic: str, read: Callable[..., Awaitable[list[Recorded]]], after: int
) -> AsyncGenerator[bytes, None]:
    caller = caller_of(request)
    with caller.backend.notices.watch(topic) as noticed:
        while True:
            noticed.clear()
            batch = await read(after=after, limit=_STREAM_BATCH)
            if batch:
                await authenticate(request)  # The key may have been revoked since.
                after = batch[-1].position
                events = (_cloud_event(recorded, caller.store.region) for recorded in batch)
                yield b"".join(sse.frame(event.type, event, event.cursor) for event in events)
            if len(batch) < _STREAM_BATCH:
                await noticed.wait()


def _cloud_event(recorded: Recorded, region: str) -> wire.CloudEvent:
    event = recorded.event
    data = msgspec.to_builtins(event)
    for repeated in ("type", "operation_id", "traceparent"):
        data.pop(repeated, None)
    return wire.CloudEvent(
        id=recorded.id,
        source=f"/sandlot/{region}",
        type=event.type,
        subject=recorded.stream_id,
        time=recorded.at,
        dataschema=f"urn:sandlot:event:{event.type}:{SCHEMA_VERSION}",
        data=data,
        cursor=cursors.encode(region, recorded.position),
        operationid=event.operation_id,
    )


ROUTES = [list_events]
