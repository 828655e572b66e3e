"""Merges lists and subscriptions from several regions. Their cursor holds a position for each."""

import asyncio
import heapq
from collections.abc import AsyncGenerator, Callable, Iterator
from itertools import islice
from typing import Any, Self, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from sandlot_api.http import cursors, sse
from sandlot_api.http.caller import HttpRequest, backend_of, caller_of
from sandlot_api.regions import remote
from sandlot_api.regions.peers import Unreachable
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import encode_cursor
from sandlot_shared.store.config import confinement

T = TypeVar("T")

_OWN_PARAMETERS = ("regions", "cursor", "limit", "wait")
_LONG_POLL_S = 20
_STREAM_BATCH = 500
_RETRY_S = 1


def _merged(
    pages: list[wire.Page[T]], key: Callable[[T], Any], reverse: bool = False
) -> Iterator[T]:
    """Merges sorted pages.

    It stops when a page that has a successor runs out, because the successor's first item might
    come next.
    """
    lasts = {id(page.items[-1]) for page in pages if page.items and page.next_cursor}
    for item in heapq.merge(*(page.items for page in pages), key=key, reverse=reverse):
        yield item
        if id(item) in lasts:
            return


class RegionFanout:
    def __init__(self, request: HttpRequest, regions: list[str], cursor: str | None) -> None:
        self._request, self._peers = request, backend_of(request).peers
        self._regions = regions
        self._places = cursors.places(cursor)

    @classmethod
    async def over(cls, request: HttpRequest, regions: str, cursor: str | None = None) -> Self:
        """`regions` is names with commas between, or `all` that the tenant may use."""
        caller, peers = caller_of(request), backend_of(request).peers
        store, tenant_id, here = caller.store, caller.tenant_id, peers.region
        if regions == "all":
            names = await confinement.allowed(store, tenant_id, [here, *peers.others])
            return cls(request, names if here in names else [here], cursor)
        peers.require_known("regions", names := list(dict.fromkeys(regions.split(","))))
        if names != [here]:
            await confinement.require(store, tenant_id, here, *names)
        return cls(request, names, cursor)

    async def end_of_history(self) -> wire.Cursor:
        """A silent region gets no place in it, so its events begin with its first."""
        asked = (self._get(each, wire.Cursor, []) for each in self._regions)
        for end in filter(None, await asyncio.gather(*asked)):
            self._places |= cursors.places(end.cursor)
        return wire.Cursor(encode_cursor(self._places))

    async def sandboxes(self, limit: int) -> wire.Page[wire.SandboxInfo]:
        pages, silent = await self._pages(wire.SandboxInfo, limit)
        newest_first = _merged(pages, lambda each: (each.created_at, each.id), reverse=True)
        items = cursors.fit_page(islice(newest_first, limit))
        self._places |= {each.region: (each.created_at, each.id) for each in items}
        return wire.Page(items, self._next_cursor(pages, len(items)), silent)

    async def events(self, limit: int) -> wire.Page[wire.CloudEvent]:
        """Merges the regions' events by time, and keeps each region's events in their own order."""
        pages, silent = await self._pages(wire.CloudEvent, limit)
        oldest_first = islice(_merged(pages, lambda each: each.time), limit)
        if items := cursors.fit_page(map(self._advance_past, oldest_first)):
            # `_advance_past` also passed the event that did not fit, so step back.
            self._places = cursors.places(items[-1].cursor)
        return wire.Page(items, self._next_cursor(pages, len(items)), silent)

    async def follow(self) -> AsyncGenerator[bytes, None]:
        news: asyncio.Queue[list[wire.CloudEvent] | wire.RegionInfo | Exception] = asyncio.Queue(1)

        async def poll(region: str) -> None:
            cursor, was_reachable = self._cursor_in(region), True
            while True:
                try:
                    wait_s = _LONG_POLL_S if was_reachable else 0
                    page = await self._page(region, wire.CloudEvent, cursor, _STREAM_BATCH, wait_s)
                except Exception as error:
                    if isinstance(error, RequestError) and error.code == Code.RATE_LIMITED:
                        await asyncio.sleep(_RETRY_S)
                        continue
                    await news.put(error)
                    return
                if (is_reachable := page is not None) != was_reachable:
                    url = self._peers.urls.get(region)
                    await news.put(wire.RegionInfo(region, url, was_reachable := is_reachable))
                if page is None:
                    await asyncio.sleep(_RETRY_S)
                elif page.items:
                    cursor = page.items[-1].cursor
                    await news.put(page.items)
                else:
                    cursor = page.next_cursor or cursor

        polls = [asyncio.create_task(poll(region)) for region in self._regions]
        try:
            while not isinstance(latest := await news.get(), Exception):
                if isinstance(latest, wire.RegionInfo):
                    yield sse.frame("region", latest)
                else:
                    events = map(self._advance_past, latest)
                    yield b"".join(sse.frame(each.type, each, each.cursor) for each in events)
            raise latest
        finally:
            for each in polls:
                each.cancel()

    def _advance_past(self, event: wire.CloudEvent) -> wire.CloudEvent:
        self._places |= cursors.places(event.cursor)
        return replace(event, cursor=encode_cursor(self._places))

    def _cursor_in(self, region: str) -> str | None:
        return cursors.encode(region, self._places[region]) if region in self._places else None

    def _next_cursor(self, pages: list[wire.Page[Any]], taken: int) -> str | None:
        has_more = taken < sum(len(page.items) + bool(page.next_cursor) for page in pages)
        return encode_cursor(self._places) if has_more else None

    async def _pages(self, kind: type[T], limit: int) -> tuple[list[wire.Page[T]], list[str]]:
        asked = (self._page(each, kind, self._cursor_in(each), limit) for each in self._regions)
        pages = dict(zip(self._regions, await asyncio.gather(*asked), strict=True))
        return list(filter(None, pages.values())), [name for name in pages if pages[name] is None]

    async def _page(
        self, region: str, kind: type[T], cursor: str | None, limit: int, wait_s: int = 0
    ) -> wire.Page[T] | None:
        """Fetches one region's page, or returns None if the region does not answer."""
        given = self._request.query_params.multi_items()
        query = [each for each in given if each[0] not in _OWN_PARAMETERS]
        own = {"cursor": cursor, "limit": limit, "wait": wait_s}
        query += [(name, str(value)) for name, value in own.items() if value]
        return await self._get(region, wire.Page[kind], query)  # type: ignore[valid-type]

    async def _get(self, region: str, kind: type[T], query: list[tuple[str, str]]) -> T | None:
        request = self._request
        target = f"{request.scope['path']}?{urlencode(query)}".encode()
        headers = [(b"authorization", request.headers["authorization"].encode("latin-1"))]
        try:
            answer = await remote.send(self._peers, region, remote.Request("GET", target, headers))
        except Unreachable:
            return None
        if answer.status == 200:
            return msgspec.json.decode(answer.body, type=kind)
        # A 401 from another region may only mean that it has not synced a new key yet.
        if answer.status >= 500 or (answer.status == 401 and region != self._peers.region):
            return None
        problem = msgspec.json.decode(answer.body, type=wire.Problem)
        raise RequestError(Code(problem.code), problem.detail)
