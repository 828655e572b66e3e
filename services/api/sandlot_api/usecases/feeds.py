"""Live events for many subscribers: each tenant's are read and encoded once, for all of its own.

A subscriber reads the store by itself until it has caught up, and then joins its tenant's feed. The
feed drops a subscriber that is slow or whose key is revoked, which then reads the store again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

import structlog

from sandlot_api.http import sse
from sandlot_api.usecases import withholding
from sandlot_api.usecases.event_waiters import EventWaiters
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol.subscriptions import Filter, Place, cloud_event, cursor_at
from sandlot_shared.store import Store
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import sandboxes

log = structlog.get_logger()

_BATCH = 500
# Small, because every subscriber that is catching up holds one batch in memory.
_BATCH_BYTES = 256 * 1024
_MAX_UNSENT_BYTES = 2 * 1024 * 1024
# Writing to many subscribers keeps the event loop from requests. So events are batched for about as
# long as those writes take, and only a few subscribers are woken at a time.
_BATCHING_S_PER_SUBSCRIBER = 0.0002
_MAX_BATCHING_S = 0.5
_WOKEN_AT_ONCE = 8
# A subscriber whose filter matches nothing still gets new cursors, or its last one would expire.
_BOOKMARK_EVERY_S = 60
_DEPARTURES = ("sandbox.moved", "sandbox.relinquished")


class SandboxLeft(Exception):
    """The sandbox that a subscriber follows has a new owner, which has all after `cursor`."""

    def __init__(self, sandbox_id: str, cursor: str) -> None:
        self.sandbox_id = sandbox_id
        self.cursor = cursor


async def read(
    store: Store,
    tenant_id: str,
    wanted: Filter,
    after: Place,
    limit: int,
    max_bytes: int = _BATCH_BYTES,
) -> history.Scan:
    """Scan the history. Raises unless it can go on from the cursor without a gap."""
    scan = await history.scan(
        store, tenant_id, wanted, after, limit=limit, max_bytes=max_bytes, with_imported=True
    )
    if scan.reached.position < after.position:
        raise RequestError(Code.INVALID_REQUEST, "cursor: lies beyond the end of this history")
    if scan.last_kept is not None:
        raise lost_cursor(store, Place(scan.last_kept, scan.reached.horizon))
    if scan.has_gap:
        onwards = cursor_at(store.region, Place(after.position, scan.reached.horizon))
        raise RequestError(
            Code.CURSOR_EXPIRED,
            "activity, or the history of deleted resources, has expired after this cursor. "
            f"To go on with all that is left, use the cursor {onwards}",
        )
    return scan


def lost_cursor(store: Store, last_kept: Place) -> RequestError:
    return RequestError(
        Code.CURSOR_LOST,
        "this region was restored from a backup that is older than this cursor, which undid the "
        "events in between. Read the state that you depend on again. To go on from the end of "
        f"the backup, use the cursor {cursor_at(store.region, last_kept)}",
    )


@dataclass(eq=False)
class _Subscriber:
    key: str
    may_see_inside: bool
    wanted: Filter
    place: Place
    unsent: list[bytes] = field(default_factory=list)
    sent_at: float = field(default_factory=time.monotonic)
    has_unsent: asyncio.Event = field(default_factory=asyncio.Event)


class Feeds:
    def __init__(self, store: Store, event_waiters: EventWaiters) -> None:
        self._store = store
        self._event_waiters = event_waiters
        self._feeds: dict[str, _Feed] = {}

    async def follow(
        self,
        tenant_id: str,
        key: str,
        may_see_inside: bool,
        wanted: Filter,
        after: Place,
        check_key: Callable[[], Awaitable[None]],
    ) -> AsyncGenerator[bytes, None]:
        subscriber = _Subscriber(key, may_see_inside, wanted, after)
        while True:
            await check_key()
            scan = await read(self._store, tenant_id, wanted, subscriber.place, _BATCH)
            subscriber.place = scan.reached
            subscriber.unsent = _frames(self._store, scan, may_see_inside)
            feed = self._join(tenant_id, subscriber) if not scan.has_more else None
            try:
                # After the join, so that the feed drops it for any departure that this misses.
                if wanted.sandbox and await self._has_left(tenant_id, wanted.sandbox):
                    if scan.events:
                        yield b"".join(subscriber.unsent[: len(scan.events)])
                    raise SandboxLeft(wanted.sandbox, _cursor_after(self._store, scan))
                while subscriber.unsent or (feed and subscriber in feed.subscribers):
                    subscriber.has_unsent.clear()
                    unsent, subscriber.unsent = subscriber.unsent, []
                    if unsent:
                        yield b"".join(unsent)
                    else:
                        await subscriber.has_unsent.wait()
            finally:
                if feed:
                    self._leave(tenant_id, feed, subscriber)

    async def _has_left(self, tenant_id: str, sandbox_id: str) -> bool:
        sandbox = await sandboxes.SANDBOXES.load(self._store, sandbox_id)
        return bool(sandbox and sandbox.tenant_id == tenant_id and sandbox.departure)

    def _join(self, tenant_id: str, subscriber: _Subscriber) -> "_Feed | None":
        """None if the feed is already past the subscriber, which must then catch up first."""
        feed = self._feeds.get(tenant_id)
        if feed is None or feed.task.done():
            feed = _Feed(self._store, self._event_waiters, tenant_id, subscriber.place)
            self._feeds[tenant_id] = feed
        elif feed.place.position > subscriber.place.position:
            return None
        feed.subscribers.add(subscriber)
        return feed

    def _leave(self, tenant_id: str, feed: "_Feed", subscriber: _Subscriber) -> None:
        feed.subscribers.discard(subscriber)
        if not feed.subscribers and self._feeds.get(tenant_id) is feed:
            del self._feeds[tenant_id]
            feed.task.cancel()


class _Feed:
    def __init__(
        self, store: Store, event_waiters: EventWaiters, tenant_id: str, place: Place
    ) -> None:
        self._store = store
        self._tenant_id = tenant_id
        self.place = place
        self.subscribers: set[_Subscriber] = set()
        self.task = asyncio.create_task(self._run(event_waiters))

    async def _run(self, event_waiters: EventWaiters) -> None:
        try:
            with event_waiters.watch(self._tenant_id) as waiter:
                while self.subscribers:
                    waiter.clear()
                    if not await self._fan_out():
                        await waiter.wait()
                        batching_s = len(self.subscribers) * _BATCHING_S_PER_SUBSCRIBER
                        await asyncio.sleep(min(batching_s, _MAX_BATCHING_S))
        except Exception as error:
            log.warning("a feed failed", error=repr(error))
        finally:
            for subscriber in list(self.subscribers):
                self._drop(subscriber)

    async def _fan_out(self) -> bool:
        """Hand the next batch to the subscribers, and return whether more events follow."""
        store = self._store
        scan = await read(store, self._tenant_id, history.EVERYTHING, self.place, _BATCH)
        if not scan.events:
            return False
        # No await between these two: a subscriber that joins later has read these events itself.
        self.place, subscribers = scan.reached, list(self.subscribers)
        valid = {k for k in {e.key for e in subscribers} if await tenants.authenticate(store, k)}
        labels: dict[str, dict[str, str]] = {}
        if any(each.wanted.metadata for each in subscribers):
            labels = await sandboxes.metadata_of(store, list({e.subject for e in scan.events}))
        frames = {e: _frames(store, scan, e) for e in {each.may_see_inside for each in subscribers}}
        departed = {each.subject for each in scan.events if each.type in _DEPARTURES}
        for number, subscriber in enumerate(subscribers, 1):
            is_slow = sum(map(len, subscriber.unsent)) > _MAX_UNSENT_BYTES
            if subscriber.key not in valid or is_slow or subscriber.wanted.sandbox in departed:
                self._drop(subscriber)
            elif subscriber.place.position < scan.reached.position:
                subscriber.unsent += (
                    frame
                    for each, frame in zip(
                        scan.events, frames[subscriber.may_see_inside], strict=True
                    )
                    if each.position > subscriber.place.position
                    and subscriber.wanted.takes(each, labels.get(each.subject, {}))
                )
                subscriber.place = scan.reached
                if (
                    not subscriber.unsent
                    and time.monotonic() > subscriber.sent_at + _BOOKMARK_EVERY_S
                ):
                    subscriber.unsent.append(sse.bookmark(cursor_at(store.region, scan.reached)))
                if subscriber.unsent:
                    subscriber.sent_at = time.monotonic()
                    subscriber.has_unsent.set()
            if number % _WOKEN_AT_ONCE == 0:
                await asyncio.sleep(0)
        return scan.has_more

    def _drop(self, subscriber: _Subscriber) -> None:
        self.subscribers.discard(subscriber)
        subscriber.has_unsent.set()


def _cursor_after(store: Store, scan: history.Scan) -> str:
    """An imported event's position in this region would mean nothing to another."""
    if scan.has_more:
        return cloud_event(scan.events[-1], store.region, scan.reached.horizon).cursor
    return cursor_at(store.region, scan.reached)


def _frames(store: Store, scan: history.Scan, may_see_inside: bool) -> list[bytes]:
    found = (cloud_event(each, store.region, scan.reached.horizon) for each in scan.events)
    shown = found if may_see_inside else map(withholding.event, found)
    return [sse.frame(each.type, each, each.cursor) for each in shown]
