"""The owner's side of replicas and moves: it has the keeper catch up, and records its answers.

The keeper reads all that it needs from the owner, so no message that is late can carry old state.
"""

import asyncio
from datetime import timedelta

import structlog
from msgspec import Struct

from sandlot_api.http.caller import Backend
from sandlot_api.regions import copying
from sandlot_api.regions.peers import Unreachable
from sandlot_api.regions.rpc import Topic
from sandlot_shared.domain.errors import Cause, Code, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.ownership import Claim, Holding, Offer
from sandlot_shared.domain.sandbox import Sandbox, commands, moves
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import START, Filter, Place, StoredEvent
from sandlot_shared.protocol.transfers import Progress
from sandlot_shared.runtime.background import Background
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store.config import confinement
from sandlot_shared.store.log import history
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state import belongings, ownership, progress, replications, variables
from sandlot_shared.store.state.replications import Replication

log = structlog.get_logger()

_SWEEP_S = 0.5
_AT_ONCE = 32
_WHILE_COPYING = timedelta(seconds=1)
_LONGEST_BACKOFF_S = 30
_EVENTS_AT_ONCE = 500


class Subject(Struct, frozen=True):
    sandbox_id: str
    asker: str


class Parcel(Struct, frozen=True):
    """An offer, with the values that never go into an event."""

    offer: Offer
    env: dict[str, str] = {}
    source_keys: dict[str, str] = {}
    secrets: dict[str, str] = {}


class Receipt(Struct, frozen=True):
    holding: Holding
    claim: Claim | None = None
    """Set if the keeper knows of a later owner than the asker."""
    progress: wire.TransferProgress | None = None


REFRESH: Topic[Subject, Receipt] = Topic("replica.refresh", Subject, Receipt)
PARCEL: Topic[Subject, Parcel] = Topic("replica.parcel", Subject, Parcel)
HISTORY: Topic[tuple[Subject, int], tuple[list[StoredEvent], bool]] = Topic(
    "replica.history", tuple[Subject, int], tuple[list[StoredEvent], bool]
)
RECORD: Topic[tuple[Subject, str], list[belongings.Entry]] = Topic(
    "replica.record", tuple[Subject, str], list[belongings.Entry]
)
BELONGINGS: Topic[Subject, belongings.Belongings] = Topic(
    "replica.belongings", Subject, belongings.Belongings
)


class Replicator:
    """Every api runs one. They may repeat each other's steps."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._store = backend.store
        self._busy: set[str] = set()
        self._tasks = Background()
        PARCEL.serve(backend.peers, self._parcel)
        HISTORY.serve(backend.peers, self._history)
        RECORD.serve(backend.peers, self._record)
        BELONGINGS.serve(backend.peers, self._belongings)

    async def run(self) -> None:
        if self._backend.peers.others:
            await PeriodicTask("replication", self._sweep, _SWEEP_S).run()

    async def _sweep(self) -> None:
        for each in await replications.due(self._store, _AT_ONCE - len(self._busy), self._busy):
            self._busy.add(each)
            self._tasks.start(self._advance(each))

    async def _advance(self, sandbox_id: str) -> None:
        try:
            while (row := await replications.load(self._store, sandbox_id)) and await self._step(
                row
            ):
                pass
        except Exception as error:
            log.warning("a replica's step failed", sandbox_id=sandbox_id, error=repr(error))
            await asyncio.sleep(1)
        finally:
            self._busy.discard(sandbox_id)

    async def _step(self, row: Replication) -> bool:
        """Returns whether the next step can follow at once."""
        backend, store, keeper = self._backend, self._store, row.region
        sandbox = await sandboxes.load(store, row.sandbox_id)
        wanted = moves.wanted_in(sandbox)
        if wanted and not await confinement.allowed(store, sandbox.tenant_id, [wanted]):
            why = Failure(Cause.REGION_REFUSED, f"the tenant may no longer use the region {wanted}")
            stop = commands.Update(None, replica_region=None)
            await self._apply(
                sandbox, commands.MissReplica(wanted, why) if sandbox.moving_to else stop
            )
            return True
        if keeper not in backend.peers.others or keeper in backend.fence.lost:
            if wanted == keeper or (sandbox.departure and keeper in backend.peers.others):
                why = Failure(Cause.REGION_LOST, f"the region {keeper} is lost")
                return await self._missed(row, sandbox, why)
            return await self._release(row, wanted)
        try:
            receipt = await REFRESH.ask(backend.peers, keeper, Subject(sandbox.id, store.region))
        except RequestError as error:
            return await self._missed(row, sandbox, _failure_of(error, keeper))
        if receipt.claim:
            await backend.fence.give_up(receipt.claim)
        if wanted != keeper:
            stamp = receipt.holding.stamp
            is_done = stamp is None or stamp.ownership_epoch > sandbox.ownership_epoch
            return is_done and await self._release(row, wanted)
        return await self._observe(row, sandbox, receipt)

    async def _observe(self, row: Replication, sandbox: Sandbox, receipt: Receipt) -> bool:
        store, holding = self._store, receipt.holding
        if sandbox.moving_to and holding.is_current:
            crash_point("api.move.before_commit")
        after = await self._apply(sandbox, commands.ObserveReplica(row.region, holding))
        if after.departure:
            crash_point("api.move.committed")
            return True
        if after.moving_to:
            if after.active and (so_far := receipt.progress):
                await progress.record(
                    store,
                    Progress(
                        operation_id=after.active.id,
                        direction="store",
                        done_bytes=so_far.done_bytes,
                        total_bytes=so_far.total_bytes,
                    ),
                )
        elif holding.failure:
            await self._back_off(row)
        elif holding.is_current:
            await replications.postpone(store, row, replications.LONGEST_PAUSE)
        else:
            await replications.postpone(store, row, _WHILE_COPYING, row.failures)
        return False

    async def _missed(self, row: Replication, sandbox: Sandbox, why: Failure) -> bool:
        after = await self._apply(sandbox, commands.MissReplica(row.region, why))
        if not after.moving_to:
            await self._back_off(row)
        return False

    async def _release(self, row: Replication, wanted: str | None) -> bool:
        if wanted:
            await replications.redirect(self._store, row, wanted)
        else:
            await replications.finish(self._store, row)
        return True

    async def _back_off(self, row: Replication) -> None:
        pause = timedelta(seconds=min(2 ** min(row.failures, 10), _LONGEST_BACKOFF_S))
        await replications.postpone(self._store, row, pause, row.failures + 1)

    async def _apply(self, sandbox: Sandbox, command: object) -> Sandbox:
        """It decides on the present state, since the keeper's answer may be of a later one."""
        return (await append(self._store, sandboxes.SANDBOXES, sandbox.id, command)).state

    async def _offer(self, subject: Subject) -> tuple[Sandbox, Offer]:
        """The keeper is read after the sandbox: a region loses that role only to a later stamp."""
        store = self._store
        sandbox = await sandboxes.load(store, subject.sandbox_id)
        row = await replications.load(store, sandbox.id)
        restore = await ownership.last_restore(store)
        offer = moves.offer_to(sandbox, subject.asker, row.region if row else None, restore)
        if offer is None:
            raise RequestError(Code.UNAVAILABLE, "another region has yet to drop its replica")
        if offer.original:
            await confinement.require(store, sandbox.tenant_id, subject.asker)
        return sandbox, offer

    async def _offered(self, subject: Subject) -> Sandbox:
        sandbox, offer = await self._offer(subject)
        if not (offer.original or offer.handover):
            raise RequestError(Code.UNAVAILABLE, f"sandbox {sandbox.id} is no longer offered")
        return sandbox

    async def _parcel(self, subject: Subject) -> Parcel:
        store, key = self._store, self._backend.encryption_key
        sandbox, offer = await self._offer(subject)
        if offer.original is None:
            return Parcel(offer)
        layer = offer.original.layer
        return Parcel(
            offer,
            await variables.load_env(store, key, sandbox.id),
            await copying.source_keys(self._backend, sandbox.tenant_id, layer) if layer else {},
            await belongings.transient_secrets(store, key, sandbox),
        )

    async def _history(self, question: tuple[Subject, int]) -> tuple[list[StoredEvent], bool]:
        sandbox = await self._offered(question[0])
        scan = await history.scan(
            self._store,
            sandbox.tenant_id,
            Filter(sandbox_id=sandbox.id),
            Place(question[1], START.horizon),
            limit=_EVENTS_AT_ONCE,
            max_bytes=wire.MAX_PAGE_BYTES,
            with_imported=True,
        )
        return list(scan.events), scan.has_more

    async def _record(self, question: tuple[Subject, str]) -> list[belongings.Entry]:
        sandbox, key = await self._offered(question[0]), self._backend.encryption_key
        return await belongings.export_entries(self._store, key, sandbox, question[1])

    async def _belongings(self, subject: Subject) -> belongings.Belongings:
        return await belongings.export(self._store, await self._offered(subject))


def _failure_of(error: RequestError, region: str) -> Failure:
    if isinstance(error, Unreachable) or error.code == Code.UNAVAILABLE:
        return Failure(Cause.REGION_UNREACHABLE, f"the region {region} is not answering")
    return Failure(Cause.REGION_REFUSED, error.message)
