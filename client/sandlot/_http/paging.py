"""Follows a list's cursors. A page may hold fewer items than asked, as its size is limited too."""

import warnings
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from sandlot._http.call import Call
from sandlot._http.session import Session
from sandlot.errors import RegionUnreachableWarning
from sandlot_shared.protocol.wire import Page

T = TypeVar("T")

_LARGEST_PAGE = 1000


async def first(
    session: Session, limit: int | None, call: Call, page_type: type[Page[T]]
) -> list[T]:
    """The first `limit` items, or all of them if it is None."""
    found: list[T] = []
    if limit is not None:
        call = replace(call, query={**call.query, "limit": min(limit, _LARGEST_PAGE)})
    async with aclosing(items(session, call, page_type)) as unread:
        while limit is None or len(found) < limit:
            if (item := await anext(unread, None)) is None:
                break
            found.append(item)
    return found


async def items(session: Session, call: Call, page_type: type[Page[T]]) -> AsyncGenerator[T, None]:
    while True:
        page = await session.fetch(call, page_type)
        for region in page.unreachable_regions:
            warnings.warn(RegionUnreachableWarning(region), stacklevel=1)
        for item in page.items:
            yield item
        if page.next_cursor is None:
            return
        call = replace(call, query={**call.query, "cursor": page.next_cursor})
