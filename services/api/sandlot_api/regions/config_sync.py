"""Keeps the configuration that regions share in step: each polls the others' sync logs."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import partial

import msgspec
import structlog

from sandlot_api.regions.peers import Peers, Unreachable
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.snapshot.commands import Discard
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.config import shared_templates, sync, tenants
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.snapshots import SNAPSHOTS

log = structlog.get_logger()

_READ_TOPIC = "config"
_PUSH_TOPIC = "config_changed"
_EVERY_S = 1.0
# A copy of a template's version can end after that version's deletion.
_DISCARD_EVERY_S = 60.0
# How long a call waits for other regions, where the next poll would do the same.
_PATIENCE_S = 2.0
# Longer, since the forwarded call that follows a push would otherwise find an old version.
_PUSH_PATIENCE_S = 10.0


class ConfigSync:
    def __init__(self, store: Store, peers: Peers, encryption_key: bytes) -> None:
        self._store = store
        self._peers = peers
        self._key = encryption_key
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._pulled_at: dict[str, float] = {}
        self._cursors_there = defaultdict[str, sync.Cursor](sync.Cursor)
        peers.handlers[_READ_TOPIC] = self._answer_read
        peers.handlers[_PUSH_TOPIC] = self._answer_push

    async def run(self) -> None:
        if not self._peers.others:
            return
        async with asyncio.TaskGroup() as tasks:
            for region in self._peers.others:
                poll = partial(self._poll, region)
                tasks.create_task(PeriodicTask(f"configuration of {region}", poll, _EVERY_S).run())
            discard = PeriodicTask("obsolete versions", self.discard_obsolete, _DISCARD_EVERY_S)
            tasks.create_task(discard.run())

    async def catch_up(self, regions: Iterable[str] | None = None) -> set[str]:
        """Fetches the changes of these regions, by default of all that were answering.

        Returns the regions that it is now level with.
        """
        regions = self._answering() if regions is None else regions
        return await _done_in_time({each: self._pull(each) for each in regions})

    async def push(self, region: str, tenant_id: str) -> None:
        """Has the region fetch what it lacks of the tenant's changes. Raises `Unreachable`."""
        if await sync.has_news(self._store, tenant_id, self._cursors_there[region]):
            answer = await self._peers.ask(region, _PUSH_TOPIC, self._peers.region.encode())
            self._cursors_there[region] = msgspec.msgpack.decode(answer, type=sync.Cursor)

    async def announce(self, tenant_id: str) -> set[str]:
        """After a change, so that the caller finds it in any region. Returns those that have it."""

        async def deliver(region: str) -> None:
            await self.push(region, tenant_id)
            if await sync.has_news(self._store, tenant_id, self._cursors_there[region]):
                raise Unreachable(region)

        return await _done_in_time({each: deliver(each) for each in self._answering()})

    async def revoke_key(
        self, key_id: str, tenant_id: str | None, cascade: bool, actor: str | None
    ) -> None:
        # A revocation ends the keys that this key has made and this region does not know of.
        heard = await self.catch_up()
        maker = region_of(key_id, Kind.KEY)
        owner = await tenants.revoke_key(
            self._store,
            key_id,
            tenant_id=tenant_id,
            cascade=cascade,
            actor=actor,
            may_be_unknown=maker in self._peers.others and maker not in heard,
        )
        await self.announce(owner)

    async def discard_obsolete(self, tenant_id: str | None = None) -> None:
        for snapshot_id in await shared_templates.obsolete_snapshots(self._store, tenant_id):
            with suppress(RequestError):  # Its tenant has just been erased.
                await append(self._store, SNAPSHOTS, snapshot_id, Discard())

    def _answering(self) -> list[str]:
        return [each for each in self._peers.others if each in self._peers.reachable]

    async def _poll(self, region: str) -> None:
        with suppress(Unreachable):
            await self._pull(region)

    async def _pull(self, region: str) -> None:
        """Merges all that the region has logged so far. Calls that wait together share one pull."""
        clock = asyncio.get_running_loop().time
        called_at = clock()
        async with self._turns[region]:
            if self._pulled_at.get(region, called_at) > called_at:
                return
            started_at, has_more = clock(), True
            try:
                while has_more:
                    has_more = await self._pull_page(region)
            except Unreachable:
                self._peers.reachable.discard(region)
                raise
            self._pulled_at[region] = started_at
            self._peers.reachable.add(region)

    async def _pull_page(self, region: str) -> bool:
        cursor = await sync.load_cursor(self._store, region)
        question = msgspec.msgpack.encode((self._peers.region, cursor))
        answer = await self._peers.ask(region, _READ_TOPIC, question)
        page = msgspec.msgpack.decode(answer, type=sync.Page)
        await sync.merge(self._store, self._key, page)
        for tenant_id in {
            entry.tenant_id
            for entry in (each.entry for each in page.changes)
            if entry.kind == "confinement" or (entry.kind == "version" and entry.is_deleted)
        }:
            await self.discard_obsolete(tenant_id)
        if page.next != cursor:
            await sync.save_cursor(self._store, region, page.next)
        return page.has_more

    async def _answer_read(self, question: bytes) -> bytes:
        reader, cursor = msgspec.msgpack.decode(question, type=tuple[str, sync.Cursor])
        self._cursors_there[reader] = cursor
        return msgspec.msgpack.encode(await sync.read(self._store, self._key, reader, cursor))

    async def _answer_push(self, question: bytes) -> bytes:
        # A pull that fails leaves the cursor behind, so the next call pushes again.
        region = question.decode()
        await _done_in_time({region: self._pull(region)}, _PUSH_PATIENCE_S)
        return msgspec.msgpack.encode(await sync.load_cursor(self._store, region))


async def _done_in_time(
    steps: dict[str, Awaitable[None]], limit_s: float = _PATIENCE_S
) -> set[str]:
    """Runs a step for each region, and returns the regions whose step has succeeded."""

    async def attempt(region: str) -> str | None:
        try:
            await asyncio.wait_for(steps[region], limit_s)
        except Exception as error:
            log.info("left to the next poll", peer=region, error=repr(error))
            return None
        return region

    return set(filter(None, await asyncio.gather(*map(attempt, steps))))
