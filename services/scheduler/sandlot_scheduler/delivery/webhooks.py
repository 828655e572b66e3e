"""Delivers events to webhooks: each one's in order, one at a time, and at least once."""

import asyncio
import random
import ssl
import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import msgspec
import structlog

from sandlot_shared.domain.events import Recorded
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Place, by_reference, cloud_event
from sandlot_shared.protocol.webhooks import (
    allowed_private_ranges,
    destinations,
    parse_url,
    signed_headers,
)
from sandlot_shared.runtime.background import Background
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store import Store
from sandlot_shared.store.config import webhooks
from sandlot_shared.store.config.webhooks import Claim
from sandlot_shared.store.log import history

log = structlog.get_logger()

_SWEEP_EVERY_S = 1.0
_TIMEOUT_S = 15
_BODY_TIMEOUT_S = 0.2
# A limit for each tenant, so that a replay cannot keep the event loop from placing sandboxes.
_REQUESTS_PER_S = 200
_CLAIM = timedelta(seconds=2 * _TIMEOUT_S)
_BATCH = 100
_MAX_BACKOFF_S = 3600
# About three days.
_MAX_FAILURES = 84


def backoff(failures: int) -> timedelta | None:
    """The delay before the next attempt, or None when the webhook is to be disabled."""
    if failures >= _MAX_FAILURES:
        return None
    return timedelta(seconds=min(2 ** (failures - 1), _MAX_BACKOFF_S) * random.uniform(0.9, 1.1))


class WebhookDispatcher:
    """Each webhook has a task of its own, so a slow one holds up no other."""

    def __init__(self, settings: SchedulerSettings, store: Store, key: bytes) -> None:
        self._store = store
        self._key = key
        self._allowed_ranges = allowed_private_ranges(settings)
        self._tls = ssl.create_default_context()
        self._tenants: set[str] = set()
        self._next_start = defaultdict[str, float](float)
        self._tasks = Background()
        # Leaves most of the database's connections to operations.
        self._database_slots = asyncio.Semaphore(2)
        self.task = PeriodicTask("webhooks", self._sweep, _SWEEP_EVERY_S)

    def follows(self, tenant_id: str) -> bool:
        return tenant_id in self._tenants

    def notice(self, events: list[Recorded]) -> None:
        if any(each.tenant_id in self._tenants for each in events):
            self.task.nudge()

    async def _sweep(self) -> None:
        self._tenants = await webhooks.subscribed_tenants(self._store)
        if self._tenants:
            for claim in await webhooks.claim_due(self._store, self._key, _CLAIM):
                self._tasks.start(self._serve(claim))

    async def _serve(self, claim: Claim) -> None:
        try:
            # Webhooks share no client: it pools connections by address, but each connection's
            # certificate was checked for one host name.
            async with httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as http:
                await self._deliver_batch(claim, http)
        except Exception as error:
            log.warning("a delivery failed, and resumes when its claim expires", error=repr(error))
        self.task.nudge()

    async def _deliver_batch(self, claim: Claim, http: httpx.AsyncClient) -> None:
        async with self._database_slots:
            scan = await history.scan(
                self._store,
                claim.tenant_id,
                claim.wanted,
                claim.place,
                limit=_BATCH,
                max_bytes=wire.MAX_PAGE_BYTES,
            )
        horizon = scan.reached.horizon
        claim = claim._replace(place=Place(claim.place.position, horizon))
        if scan.has_gap and not await self._advance(claim, _CLAIM, _gap()):
            return
        for stored in scan.events:
            await self._pace(claim.tenant_id)
            event = cloud_event(stored, self._store.region, horizon)
            delivery = await self._attempt(claim, http, event, stored.position)
            if delivery.error:
                claim = claim._replace(failures=delivery.attempt)
                is_gone = delivery.status == httpx.codes.GONE
                await self._advance(claim, None if is_gone else backoff(claim.failures), delivery)
                return
            claim = claim._replace(place=Place(stored.position, horizon), failures=0)
            if not await self._advance(claim, _CLAIM, delivery):
                return
        await self._advance(claim._replace(place=scan.reached, failures=0), timedelta())

    async def _pace(self, tenant_id: str) -> None:
        start = max(now := time.monotonic(), self._next_start[tenant_id])
        self._next_start[tenant_id] = start + 1 / _REQUESTS_PER_S
        await asyncio.sleep(start - now)

    async def _advance(
        self, claim: Claim, due_in: timedelta | None, delivery: wire.Delivery | None = None
    ) -> bool:
        async with self._database_slots:
            return await webhooks.advance(self._store, claim, due_in, delivery)

    async def _attempt(
        self, claim: Claim, http: httpx.AsyncClient, event: wire.CloudEvent, position: int
    ) -> wire.Delivery:
        at, began, status = datetime.now(UTC), time.monotonic(), None
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                status = await self._post(claim, http, event.id, msgspec.json.encode(event))
                if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
                    # A retry would be just as large, and would hold up every later event.
                    body = by_reference(event, self._store.region, position)
                    status = await self._post(claim, http, event.id, body)
            error = None if httpx.codes.is_success(status) else f"the answer was {status}"
        except TimeoutError:
            error = f"no answer within {_TIMEOUT_S} s"
        except Exception as failure:  # A malformed answer makes httpx raise many kinds of error.
            error = (str(failure) or type(failure).__name__)[:300].replace("\0", "")
        return wire.Delivery(
            event_id=event.id,
            type=event.type,
            at=at,
            attempt=claim.failures + 1,
            status=status,
            error=error,
            duration_ms=round((time.monotonic() - began) * 1000, 1),
        )

    async def _post(self, claim: Claim, http: httpx.AsyncClient, event_id: str, body: bytes) -> int:
        """Connects to the address that was checked, not the name, and follows no redirect."""
        url = parse_url(claim.url)
        if not (addresses := await destinations(url, self._allowed_ranges)):
            raise OSError(f"{url.host} has no IPv4 address")
        headers = signed_headers(claim.secret, event_id, int(time.time()), body)
        headers |= {"Host": url.netloc.decode(), "Content-Type": "application/cloudevents+json"}
        async with http.stream(
            "POST",
            url.copy_with(host=str(addresses[claim.failures % len(addresses)])),
            content=body,
            headers=headers | {"User-Agent": "Sandlot"},
            extensions={"sni_hostname": url.raw_host.decode()},
        ) as answer:
            # Only the status matters. Reading a short body lets the connection be reused.
            with suppress(TimeoutError, httpx.HTTPError):
                async with asyncio.timeout(_BODY_TIMEOUT_S):
                    async for _ in answer.aiter_raw():
                        if answer.num_bytes_downloaded > wire.MAX_BODY_BYTES:
                            break
            return answer.status_code


def _gap() -> wire.Delivery:
    return wire.Delivery(
        event_id=None,
        type=None,
        at=datetime.now(UTC),
        attempt=0,
        status=None,
        error="activity or deleted resources' events may have expired before they were delivered",
        duration_ms=0,
    )
