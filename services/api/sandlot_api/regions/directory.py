"""Brings the other regions' keys and revocations here, so that one key works in all."""

import asyncio
import hashlib
from functools import partial

import msgspec

from sandlot_api.regions.peers import Peers, Unreachable
from sandlot_shared.retries import Routine
from sandlot_shared.store import Store, directory

_TOPIC = "directory"
_EVERY_S = 1.0


class Directory:
    """Each region is asked for all of its own, so one that was cut off has missed nothing."""

    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers
        self._digests: dict[str, bytes] = {}
        peers.handlers[_TOPIC] = self._answer

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for region in self._peers.others:
                routine = Routine(f"keys of {region}", partial(self._fetch, region), _EVERY_S)
                tasks.create_task(routine.run())

    async def _fetch(self, region: str) -> None:
        try:
            answer = await self._peers.ask(region, _TOPIC, self._digests.get(region, b""))
        except Unreachable:
            self._peers.reachable.discard(region)
            return
        if answer:
            listings = msgspec.msgpack.decode(answer, type=list[directory.Listing])
            await directory.take(self._store, region, listings)
            self._digests[region] = hashlib.sha256(answer).digest()
        self._peers.reachable.add(region)

    async def _answer(self, known_digest: bytes) -> bytes:
        """Empty if nothing has changed."""
        listings = msgspec.msgpack.encode(await directory.own(self._store))
        return b"" if hashlib.sha256(listings).digest() == known_digest else listings
