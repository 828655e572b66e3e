"""Live events for many subscribers: each tenant's are read and encoded once, for all of its own.

A subscriber reads the store by itself until it has caught up, and then joins its tenant's feed. The
feed lets go of one that is slow or whose key is revoked, and that one goes back to the store.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

import structlog

from sandlot_api import sse
from sandlot_api.notices import Notices
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Recorded
from sandlot_shared.store import Store, history, sandboxes, tenants
from sandlot_shared.subscriptions import Filter, Place, cloud_event, cursor_at

log = structlog.get_logger()

_BATCH = 500
_MOST_UNSENT = 2000
# A write to each of many subscribers takes the loop from requests. So events gather for about as
# long as that takes, and go out a few subscribers at a time.
_GATHERING_S_PER_SUBSCRIBER = 0.0002
_LONGEST_GATHERING_S = 0.5
_WOKEN_AT_ONCE = 8
# One whose filter matches nothing still gets newer cursors, or its last would expire.
_TELL_EVERY_S = 60


async def read(
    store: Store, tenant_id: str, wanted: Filter, after: Place, limit: int
) -> history.Scan:
    """Refuses rather than leave a gap."""
    scan = await history.scan(store, tenant_id, wanted, after, limit=limit)
    if scan.reached.position < after.position:
        why = "lies beyond the end of this history, as after a restore from a backup"
        raise Refusal(Code.INVALID_REQUEST, f"cursor: {why}")
    if scan.has_gap:
        onwards = cursor_at(store.region, Place(after.position, scan.reached.horizon))
        raise Refusal(
            Code.CURSOR_EXPIRED,
            "command, egress or usage events after this cursor have expired; lifecycle events "
            f"never do. To go on with all that is left, use the cursor {onwards}",
        )
    return scan


@dataclass(eq=False)
class _Subscriber:
    key: str
    wanted: Filter
    place: Place
    unsent: list[bytes] = field(default_factory=list)
    told_at: float = field(default_factory=time.monotonic)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Feeds:
    def __init__(self, store: Store, notices: Notices) -> None:
        self._store = store
        self._notices = notices
        self._feeds: dict[str, _Feed] = {}

    async def follow(
        self,
        tenant_id: str,
        key: str,
        wanted: Filter,
        after: Place,
        check_key: Callable[[], Awaitable[None]],
    ) -> AsyncGenerator[bytes, None]:
        subscriber = _Subscriber(key, wanted, after)
        while True:
            await check_key()
            scan = await read(self._store, tenant_id, wanted, subscriber.place, _BATCH)
            subscriber.place = scan.reached
            subscriber.unsent = [_frame(self._store, each, scan) for each in scan.events]
            feed = self._join(tenant_id, subscriber) if len(scan.events) < _BATCH else None
            try:
                while subscriber.unsent or (feed and subscriber in feed.subscribers):
                    subscriber.has_news.clear()
                    unsent, subscriber.unsent = subscriber.unsent, []
                    if unsent:
                        yield b"".join(unsent)
                    else:
                        await subscriber.has_news.wait()
            finally:
                if feed:
                    self._leave(tenant_id, feed, subscriber)

    def _join(self, tenant_id: str, subscriber: _Subscriber) -> "_Feed | None":
        """None if the feed has got ahead of it meanwhile."""
        feed = self._feeds.get(tenant_id)
        if feed is None or feed.task.done():
            feed = _Feed(self._store, self._notices, tenant_id, subscriber.place)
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
    def __init__(self, store: Store, notices: Notices, tenant_id: str, place: Place) -> None:
        self._store = store
        self._tenant_id = tenant_id
        self.place = place
        self.subscribers: set[_Subscriber] = set()
        self.task = asyncio.create_task(self._run(notices))

    async def _run(self, notices: Notices) -> None:
        try:
            with notices.watch(self._tenant_id) as noticed:
                while self.subscribers:
                    noticed.clear()
                    if await self._pass_on() < _BATCH:
                        await noticed.wait()
                        gathering_s = len(self.subscribers) * _GATHERING_S_PER_SUBSCRIBER
                        await asyncio.sleep(min(gathering_s, _LONGEST_GATHERING_S))
        except Exception as error:
            log.warning("a feed broke off", error=repr(error))
        finally:
            for subscriber in list(self.subscribers):
                self._let_go(subscriber)

    async def _pass_on(self) -> int:
        store = self._store
        scan = await read(store, self._tenant_id, history.EVERYTHING, self.place, _BATCH)
        if not scan.events:
            return 0
        # In one step: whoever joins after this has read these events by itself.
        self.place, subscribers = scan.reached, list(self.subscribers)
        valid = {k for k in {e.key for e in subscribers} if await tenants.authenticate(store, k)}
        labels: dict[str, dict[str, str]] = {}
        if any(each.wanted.metadata for each in subscribers):
            labels = await sandboxes.metadata_of(store, list({e.stream_id for e in scan.events}))
        framed = [(e, labels.get(e.stream_id, {}), _frame(store, e, scan)) for e in scan.events]
        for number, subscriber in enumerate(subscribers, 1):
            if subscriber.key not in valid or len(subscriber.unsent) > _MOST_UNSENT:
                self._let_go(subscriber)
            elif subscriber.place.position < scan.reached.position:
                subscriber.unsent += (
                    frame
                    for each, metadata, frame in framed
                    if each.position > subscriber.place.position
                    and subscriber.wanted.takes(each, metadata)
                )
                subscriber.place = scan.reached
                if not subscriber.unsent and time.monotonic() > subscriber.told_at + _TELL_EVERY_S:
                    subscriber.unsent.append(sse.bookmark(cursor_at(store.region, scan.reached)))
                if subscriber.unsent:
                    subscriber.told_at = time.monotonic()
                    subscriber.has_news.set()
            if number % _WOKEN_AT_ONCE == 0:
                await asyncio.sleep(0)
        return len(scan.events)

    def _let_go(self, subscriber: _Subscriber) -> None:
        self.subscribers.discard(subscriber)
        subscriber.has_news.set()


def _frame(store: Store, recorded: Recorded, scan: history.Scan) -> bytes:
    event = cloud_event(recorded, store.region, scan.reached.horizon)
    return sse.frame(event.type, event, event.cursor)
