"""Syncs the other regions' API keys and revocations to this one, so that a key works everywhere."""

import asyncio
import hashlib
from contextlib import suppress
from datetime import datetime
from functools import partial

import msgspec

from sandlot_api.regions.peers import Peers, Unreachable
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.config import key_sync, key_use

_TOPIC = "directory"
_EVERY_S = 1.0
# A region on release 0.1.0 asks without this. It would take any key for one with every scope and no
# expiry, so it is told only of such keys.
_KNOWS_SCOPES = b"scopes:"
# Apart from the keys, or each use would cause the whole list to be sent again.
_USES_TOPIC = "key_uses"
_USES_EVERY_S = 30.0


class KeySync:
    """Polls each region for its full list of keys, so a region that was cut off misses nothing."""

    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers
        self._digests: dict[str, bytes] = {}
        peers.handlers[_TOPIC] = self._answer
        peers.handlers[_USES_TOPIC] = self._answer_uses

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for region in self._peers.others:
                poller = PeriodicTask(f"keys of {region}", partial(self._fetch, region), _EVERY_S)
                tasks.create_task(poller.run())
                fetch_uses = partial(self.fetch_uses, region)
                tasks.create_task(
                    PeriodicTask(f"uses in {region}", fetch_uses, _USES_EVERY_S).run()
                )

    async def fetch_uses(self, region: str) -> None:
        """Learns when this region's keys were last used in the other one."""
        with suppress(Unreachable):
            answer = await self._peers.ask(region, _USES_TOPIC, self._store.region.encode())
            uses = msgspec.msgpack.decode(answer, type=dict[str, datetime])
            await key_use.record(self._store, uses)

    async def _answer_uses(self, home: bytes) -> bytes:
        return msgspec.msgpack.encode(await key_use.of_region(self._store, home.decode()))

    async def _fetch(self, region: str) -> None:
        known_digest = self._digests.get(region, b"")
        try:
            answer = await self._peers.ask(region, _TOPIC, _KNOWS_SCOPES + known_digest)
        except Unreachable:
            self._peers.reachable.discard(region)
            return
        if answer and (digest := hashlib.sha256(answer).digest()) != known_digest:
            records = msgspec.msgpack.decode(answer, type=list[key_sync.KeyRecord])
            await key_sync.import_keys(self._store, region, records)
            self._digests[region] = digest
        self._peers.reachable.add(region)

    async def _answer(self, question: bytes) -> bytes:
        """Returns this region's keys, or nothing if they match the asker's digest."""
        exported = await key_sync.export_keys(self._store)
        if (known_digest := question.removeprefix(_KNOWS_SCOPES)) == question:
            exported = [e for e in exported if "manage" in e.scopes and e.expires_at is None]
        records = msgspec.msgpack.encode(exported)
        return b"" if hashlib.sha256(records).digest() == known_digest else records
