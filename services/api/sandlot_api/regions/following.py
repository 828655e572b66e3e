"""Lets a reader of one sandbox's history go on across the regions that it has been in."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import urlencode

import msgspec

from sandlot_api.http import cursors, sse
from sandlot_api.http.caller import HttpRequest, backend_of
from sandlot_api.regions import remote
from sandlot_api.regions.ownership import owner_of
from sandlot_api.regions.peers import Unreachable
from sandlot_api.usecases.feeds import SandboxLeft
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import START, Place
from sandlot_shared.runtime.ids import REGION_PATTERN
from sandlot_shared.store import Store
from sandlot_shared.store.log import imported

_LONG_POLL_S = 10
_BATCH = 500
_RETRY_S = 1


async def place_of(store: Store, sandbox_id: str | None, cursor: str | None) -> Place:
    """The place that the cursor means here. For a sandbox, any of its regions may have given it."""
    regions = [each for each in cursors.places(cursor) if re.fullmatch(REGION_PATTERN, each)]
    if sandbox_id and regions:
        given = {each: cursors.event_place(each, cursor) for each in regions}
        positions = {region: place.position for region, place in given.items()}
        if (position := await imported.position_at(store, sandbox_id, positions)) is not None:
            own = given.get(store.region)
            return own if own and own.position >= position else Place(position, START.horizon)
    return cursors.event_place(store.region, cursor)


async def across_regions(request: HttpRequest, here: sse.Frames) -> AsyncGenerator[bytes, None]:
    """The frames of this region until the sandbox leaves, and from then on those of its owner."""
    try:
        async with aclosing(here):
            async for chunk in here:
                yield chunk
        return
    except SandboxLeft as left:
        sandbox_id, cursor = left.sandbox_id, left.cursor
    while True:
        if (page := await _next_page(request, sandbox_id, cursor)) is None:
            await asyncio.sleep(_RETRY_S)
        elif page.items:
            cursor = page.items[-1].cursor
            yield b"".join(sse.frame(each.type, each, each.cursor) for each in page.items)
        else:
            cursor = page.next_cursor or cursor


async def _next_page(
    request: HttpRequest, sandbox_id: str, cursor: str
) -> wire.Page[wire.CloudEvent] | None:
    """None if it is to be asked for again."""
    backend = backend_of(request)
    own = {"sandbox_id": sandbox_id, "cursor": cursor, "limit": _BATCH, "wait": _LONG_POLL_S}
    query = [each for each in request.query_params.multi_items() if each[0] not in own]
    target = f"{request.scope['path']}?{urlencode([*query, *own.items()])}".encode()
    headers = [(b"authorization", request.headers["authorization"].encode("latin-1"))]
    owner = await owner_of(backend, sandbox_id) or backend.store.region
    try:
        asked = remote.Request("GET", target, headers, via=[backend.store.region])
        answer = await remote.send(backend.peers, owner, asked)
    except Unreachable:
        return None
    if answer.status == 200:
        return msgspec.json.decode(answer.body, type=wire.Page[wire.CloudEvent])
    problem = msgspec.json.decode(answer.body, type=wire.Problem)
    if problem.code in (Code.UNAVAILABLE, Code.RATE_LIMITED):
        return None
    raise RequestError(Code(problem.code), problem.detail)
