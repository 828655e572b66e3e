"""Keeps this region from serving a sandbox that another has taken over.

Each api polls the other regions for their claims, and gives up what they own. An api that has just
started, or has stalled, may have missed a declaration that its region is lost. So it serves no
sandbox that another region could have taken, until it has heard that region. An api that has been
running all along serves its own also when it is cut off. All times here are monotonic.
"""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial

from sandlot_api.regions.peers import Peers
from sandlot_api.regions.rpc import Topic
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Stamp
from sandlot_shared.domain.ownership import Claim, Offer
from sandlot_shared.domain.replica.decisions import Receive
from sandlot_shared.domain.replica.state import replica_id_of
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.requests import wrong_state
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.projections.replicas import REPLICAS
from sandlot_shared.store.state import ownership, replications
from sandlot_shared.store.state.ownership import Cursor

_CLAIMS: Topic[tuple[str, Cursor], tuple[list[Claim], Cursor]] = Topic(
    "claims", tuple[str, Cursor], tuple[list[Claim], Cursor]
)

_POLL_S = 1.0
# A longer gap between two reads of the database was an outage of ours, or we were frozen.
_LONGEST_GAP_S = 8.0
QUIET_S = 12.0
"""How long a region must be silent to be declared lost. It knows of any outage that long."""
# A call that finds a region silent for longer asks it once more, since the link may just be back.
_FRESH_S = 3.0
_LAST_TRY_S = 1.0


class Fence:
    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers
        self.lost: set[str] = set()
        """The regions that an operator has declared lost."""
        self._awake_since = self._checked_at = time.monotonic()
        self._heard_at = dict.fromkeys(peers.others, -math.inf)
        """When the last poll that was answered in full was begun."""
        self._polls = {
            each: PeriodicTask(f"claims of {each}", partial(self._poll, each), _POLL_S)
            for each in peers.others
        }
        self._polled = asyncio.Condition()
        _CLAIMS.serve(peers, self._answer)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._polls:
                tasks.create_task(PeriodicTask("lost regions", self._check, _POLL_S).run())
            for poll in self._polls.values():
                tasks.create_task(poll.run())

    async def resolve(self, tenant_id: str, reference: str) -> Sandbox:
        """A tenant's sandbox, which this region owns. Every call on one comes through here."""
        silent = self._silent()  # Before the read, so that it is never older than what was heard.
        sandbox = await sandboxes.resolve(self._store, tenant_id, reference)
        if silent and not sandbox.departure:
            await self.require_sure(sandbox.id, silent)
            sandbox = await sandboxes.load(self._store, sandbox.id)
        if sandbox.departure:
            raise wrong_state(sandbox)
        return sandbox

    async def require_sure(self, sandbox_id: str, silent: list[str]) -> None:
        for region in await ownership.possible_owners(self._store, sandbox_id, silent):
            await self._hear(region, max(_LAST_TRY_S, self._first_poll_s))
            if self._heard_at[region] < self._awake_since:
                raise RequestError(
                    Code.UNAVAILABLE,
                    f"the region {region} may have taken sandbox {sandbox_id} over while this one "
                    f"was down, and is not answering; wait for it, or declare {region} lost",
                )

    async def after_first_polls(self) -> None:
        """For a list, which just after an outage could show what is about to be given up."""
        for region in self._silent() if self._first_poll_s > 0 else ():
            if await replications.any_in(self._store, region):
                await self._hear(region, self._first_poll_s)

    def was_heard_since(self, region: str, moment: float) -> bool:
        return self._heard_at[region] >= moment

    async def give_up(self, claim: Claim) -> None:
        """Ends this region's sandbox, or its replica, if the claim outranks it."""
        store, sandbox_id = self._store, claim.sandbox_id
        if claim.region == store.region:
            return  # It is on its way here, and its replica is all that there is of it.
        if sandbox := await sandboxes.SANDBOXES.load(store, sandbox_id):
            await append(store, sandboxes.SANDBOXES, sandbox_id, claim, loaded=sandbox)
        replica = await REPLICAS.load(store, replica_id_of(sandbox_id))
        if replica and replica.original:
            offer = Offer(sandbox_id, claim.tenant_id, Stamp(claim.ownership_epoch, 0, 0))
            await append(store, REPLICAS, replica.id, Receive(offer, store.region, ""))

    @property
    def _first_poll_s(self) -> float:
        """How much longer a poll after an outage is waited for."""
        now = self._notice_gap()
        return self._awake_since + _FRESH_S - now

    async def _hear(self, region: str, timeout_s: float) -> None:
        self._polls[region].nudge()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s), self._polled:
                await self._polled.wait_for(partial(self._is_fresh, region))

    def _silent(self) -> list[str]:
        return [e for e in self._polls if e not in self.lost and not self._is_fresh(e)]

    def _is_fresh(self, region: str) -> bool:
        now = self._notice_gap()
        return self._heard_at[region] >= max(now - _FRESH_S, self._awake_since)

    def _notice_gap(self) -> float:
        if (now := time.monotonic()) > self._checked_at + _LONGEST_GAP_S:
            self._awake_since = self._checked_at = now
        return now

    async def _check(self) -> None:
        self.lost = await ownership.lost_regions(self._store)
        self._checked_at = self._notice_gap()

    async def _poll(self, region: str) -> None:
        store, began_at, has_more = self._store, self._notice_gap(), True
        while has_more:
            before, was_heard = await ownership.cursor_of(store, region)
            try:
                claims, cursor = await _CLAIMS.ask(self._peers, region, (store.region, before))
            except RequestError:
                return
            for claim in claims:
                await self.give_up(claim)
            if cursor != before or not was_heard:
                await ownership.save_claims(store, region, claims, cursor)
            has_more = len(claims) == ownership.CLAIMS_AT_ONCE
        self._heard_at[region] = began_at
        async with self._polled:
            self._polled.notify_all()

    async def _answer(self, question: tuple[str, Cursor]) -> tuple[list[Claim], Cursor]:
        """The asker is no longer lost, so no takeover can follow the claims that it gets."""
        asker, cursor = question
        await ownership.mark_heard(self._store, asker)
        self.lost.discard(asker)
        return await ownership.own_claims(self._store, cursor)
