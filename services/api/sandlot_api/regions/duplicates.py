"""Leaves one sandbox where several regions have served a create with the same `Idempotency-Key`.

That happens while they cannot talk. Each region compares its new keys with each other region, once.
Of two that have served a key, the later to compare therefore finds the other, and settles the pair:

1. The winner's region notes that it keeps its sandbox against the loser's.
2. The loser's region gives way, unless its sandbox is in use, or is kept against the winner's.
3. If it does not, each region tells the tenant that both stay.

Both may settle at once, and even disagree. They then keep both sandboxes, and never delete both.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from sandlot_api.http.caller import Backend, Caller
from sandlot_api.regions.peers import Peers, Unreachable
from sandlot_api.usecases import operations, sandbox_requests
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import Options
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store.state import create_keys
from sandlot_shared.store.state.create_keys import Standing

_ASK, _KEEP, _GIVE_WAY = "create_keys.ask", "create_keys.keep", "create_keys.give_way"
_BOTH_STAY = "create_keys.both_stay"
_EVERY_S = 1.0
_AT_ONCE = 1000


class Knowledge(msgspec.Struct):
    """What a region knows of one key."""

    standing: Standing | None
    is_routing: bool


async def ask(peers: Peers, region: str, digests: list[str]) -> list[Knowledge]:
    answer = await peers.ask(region, _ASK, msgspec.msgpack.encode(digests))
    return msgspec.msgpack.decode(answer, type=list[Knowledge])


def survivor(standings: Sequence[Standing]) -> str | None:
    """The region whose sandbox the caller most likely knows as its own.

    One that is in use comes first. Next is one whose caller stayed for the answer, and then the one
    that was asked for last. Clocks may be wrong, so they decide that only if nothing else does.
    """
    if not standings:
        return None
    best = max(
        standings,
        key=lambda each: (
            *(each.gave_way_to is None, each.is_in_use, each.was_heard),
            *(each.attempt, each.doubts, each.asked_at, each.region),
        ),
    )
    return best.gave_way_to or best.region


class DuplicateResolver:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._store, self._peers = backend, backend.store, backend.peers
        self._peers.handlers |= {_ASK: self._answer, _KEEP: self._keep, _GIVE_WAY: self._give_way}
        self._peers.handlers[_BOTH_STAY] = self._both_stay

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for region in self._peers.others:
                compare = partial(self._compare, region)
                tasks.create_task(PeriodicTask(f"creates in {region}", compare, _EVERY_S).run())

    async def _compare(self, region: str) -> None:
        store, peers = self._store, self._peers
        with suppress(Unreachable):
            while digests := await create_keys.uncompared(store, region, _AT_ONCE):
                answers = await ask(peers, region, digests)
                for digest, theirs in zip(digests, answers, strict=True):
                    if theirs.standing:
                        await self._settle(digest, theirs.standing)
                await create_keys.note_compared(store, region, digests, peers.others)
                if len(digests) < _AT_ONCE:
                    return

    async def _settle(self, digest: str, theirs: Standing) -> None:
        ours = (await create_keys.standings(self._store, [digest])).get(digest)
        if ours is None or ours.fingerprint != theirs.fingerprint:
            return
        winner = survivor([ours, theirs])
        if winner not in (ours.region, theirs.region):
            return
        loser = theirs.region if winner == ours.region else ours.region
        if not await self._peers.ask(winner, _KEEP, msgspec.msgpack.encode((digest, loser))):
            return
        if not await self._peers.ask(loser, _GIVE_WAY, msgspec.msgpack.encode((digest, winner))):
            await create_keys.note_both_stay(self._store, digest, theirs)
            await self._peers.ask(theirs.region, _BOTH_STAY, msgspec.msgpack.encode((digest, ours)))

    async def _answer(self, question: bytes) -> bytes:
        digests = msgspec.msgpack.decode(question, type=list[str])
        routed = await create_keys.being_routed(self._store, digests)
        found = await create_keys.standings(self._store, digests)
        return msgspec.msgpack.encode([Knowledge(found.get(e), e in routed) for e in digests])

    async def _keep(self, question: bytes) -> bytes:
        digest, loser = msgspec.msgpack.decode(question, type=tuple[str, str])
        return b"kept" if await create_keys.keep(self._store, digest, loser) else b""

    async def _give_way(self, question: bytes) -> bytes:
        digest, winner = msgspec.msgpack.decode(question, type=tuple[str, str])
        if (given_up := await create_keys.give_way(self._store, digest, winner)) is None:
            return b""
        caller = Caller(self._backend, given_up.tenant_id)
        # A batch that still runs would go on creating.
        with suppress(RequestError):
            if (await operations.get(caller, given_up.operation_id, None)).kind == "batch":
                await operations.cancel(caller, given_up.operation_id)
        for sandbox_id in given_up.sandbox_ids:
            # It may be deleted already, or have moved away.
            with suppress(RequestError):
                options = Options(reason="duplicate")
                delete = await sandbox_requests.request(caller, sandbox_id, "delete", options)
                await operations.submit(caller, delete, None)
        return b"gave way"

    async def _both_stay(self, question: bytes) -> bytes:
        digest, theirs = msgspec.msgpack.decode(question, type=tuple[str, Standing])
        await create_keys.note_both_stay(self._store, digest, theirs)
        return b""
