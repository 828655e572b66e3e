"""Chooses the region of a create: the one that has served its key, or else the first with room."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec

from sandlot_api.http.caller import Caller
from sandlot_api.regions import duplicates
from sandlot_api.regions.addressing import Wishes
from sandlot_api.regions.creates import Terms
from sandlot_api.regions.ownership import owner_of
from sandlot_api.regions.peers import Unreachable
from sandlot_api.regions.remote import TERMS_HEADER
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import confinement
from sandlot_shared.store.state import create_keys

Headers = list[tuple[bytes, bytes]]
Deliver = Callable[[str, Headers, Any], Awaitable[None]]
"""Sends the request to a region with more headers, and its answer to an ASGI `send`."""

_KEY_HEADER = b"idempotency-key"
_ATTEMPT_HEADER = wire.ATTEMPT_HEADER.lower().encode()
_FULL = HTTPStatus.TOO_MANY_REQUESTS
# A region may not know a new key yet, or may lack the template or workers of the size.
_PASSED_OVER = (_FULL, HTTPStatus.UNAUTHORIZED, HTTPStatus.UNPROCESSABLE_ENTITY)


class _Answer:
    """An answer that is held back, since another region may give a better one."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    @property
    def status(self) -> int:
        return int(self._messages[0]["status"])

    async def add(self, message: dict[str, Any]) -> None:
        self._messages.append(message)

    async def pass_on(self, send: Any) -> None:
        for message in self._messages:
            await send(message)


class CreateRouter:
    def __init__(self, caller: Caller, headers: dict[bytes, bytes], deliver: Deliver) -> None:
        self._caller, self._peers, self._deliver = caller, caller.backend.peers, deliver
        self._key = headers.get(_KEY_HEADER, b"").decode("latin-1")
        attempt = headers.get(_ATTEMPT_HEADER, b"")
        self._attempt = int(attempt) if attempt.isdigit() and len(attempt) < 9 else 0
        self._doubts = 0
        self._has_key = _KEY_HEADER in headers
        self._more_headers: Headers = []
        self._has_created = False

    async def route(
        self, wishes: Wishes, names_region: Callable[[], str | None], send: Any
    ) -> None:
        """`names_region` gives the region whose names the caller means, if it is not this one."""
        here, store, tenant_id = self._peers.region, self._caller.store, self._caller.tenant_id
        wished, is_fixed = await self._wished_regions(wishes, names_region)
        self._peers.require_known("region" if len(wished) == 1 else "regions", wished)
        allowed = await confinement.allowed(store, tenant_id, [here, *self._peers.others])
        regions = [each for each in wished if each in allowed]
        if here not in allowed or not regions:
            await confinement.require(store, tenant_id, here, *wished)
        # A client's first attempt has a new key, so no region need be asked about it.
        if is_fixed or not self._key or self._attempt == 1:
            await self._try_in_turn(regions, send)
            return
        digest = create_keys.digest(tenant_id, self._key)
        holder = await self._find_holder(digest, allowed)
        try:
            await self._try_in_turn([holder] if holder else regions, send)
        finally:
            # After a create the note stays until it expires. A request that had asked the region
            # just before the create, and this one just after, would otherwise see neither.
            if not (holder or self._has_created):
                await create_keys.end_routing(store, digest)

    async def _wished_regions(
        self, wishes: Wishes, names_region: Callable[[], str | None]
    ) -> tuple[list[str], bool]:
        """The regions in order, and whether every retry of this body goes to the same one."""
        named = [wishes.region] if wishes.region else list(dict.fromkeys(wishes.regions or ()))
        home = await owner_of(self._caller.backend, wishes.snapshot_id or "")
        if home in self._peers.urls and (not named or home in named):
            return [home], True
        if wishes.snapshot_id or wishes.volumes:
            # In any other region, the same name would be another snapshot or volume.
            return named[:1] or [names_region() or self._peers.region], bool(named)
        return named or [self._peers.region], len(named) == 1

    async def _find_holder(self, digest: str, regions: list[str]) -> str | None:
        """The region that has served the key. If there is none, this request holds the routing.

        Each request notes that it is routing before it asks, so of two that race, at least one
        sees the other. That one steps back, and asks again.
        """
        store, here = self._caller.store, self._peers.region
        deadline = asyncio.get_running_loop().time() + 2 * create_keys.ROUTING_S
        while asyncio.get_running_loop().time() < deadline:
            is_ours = await create_keys.begin_routing(store, digest)
            answers = await asyncio.gather(*(self._ask(each, digest) for each in regions))
            heard = {region: each for region, each in zip(regions, answers, strict=True) if each}
            self._doubts = len(regions) - len(heard)
            holder = duplicates.survivor([e.standing for e in heard.values() if e.standing])
            is_contested = any(each.is_routing for region, each in heard.items() if region != here)
            if is_ours and not (holder or is_contested):
                return None
            if is_ours:
                await create_keys.end_routing(store, digest)
            if holder:
                return holder
            async with self._caller.request.while_connected():
                await asyncio.sleep(random.uniform(0.01, 0.2))
        raise RequestError(Code.UNAVAILABLE, "a create with this Idempotency-Key is under way")

    async def _ask(self, region: str, digest: str) -> duplicates.Knowledge | None:
        if region not in self._peers.silent:
            with suppress(Unreachable):
                return (await duplicates.ask(self._peers, region, [digest]))[0]
        return None

    async def _try_in_turn(self, regions: list[str], send: Any) -> None:
        if len(regions) == 1:
            await (await self._try(regions[0], needs_room=False)).pass_on(send)
            return
        if not self._has_key:
            # If a region's answer is lost and the next is tried, this key finds the duplicate.
            self._more_headers = [(_KEY_HEADER, secrets.token_hex(16).encode())]
        refusals: dict[str, _Answer] = {}
        # A silent region comes last, so that no create waits for it while another has room.
        for region in sorted(regions, key=lambda each: each in self._peers.silent):
            try:
                answer = await self._try(region, needs_room=True)
            except Unreachable:
                self._doubts += 1
                continue
            if answer.status < 500 and answer.status not in _PASSED_OVER:
                await answer.pass_on(send)
                return
            self._doubts += answer.status >= 500
            refusals[region] = answer
        if full := [region for region, answer in refusals.items() if answer.status == _FULL]:
            await (await self._try(full[0], needs_room=False)).pass_on(send)
        elif len(refusals) < len(regions):
            raise Unreachable(next(each for each in regions if each not in refusals))
        else:
            # A 503 comes first, since it tells the caller to try again.
            await max(refusals.values(), key=lambda each: each.status).pass_on(send)

    async def _try(self, region: str, *, needs_room: bool) -> _Answer:
        terms, answer = Terms(needs_room, self._attempt, self._doubts), _Answer()
        headers = [*self._more_headers, (TERMS_HEADER, msgspec.json.encode(terms))]
        await self._deliver(region, headers, answer.add)
        self._has_created = answer.status < 300
        return answer
