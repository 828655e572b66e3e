"""The keeper's side of replicas and moves: it reads the owner's offer, and acts on it."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from sandlot_api.http.caller import Backend
from sandlot_api.regions import admission, replication
from sandlot_api.regions.replication import Receipt, Subject
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.ownership import Claim, Offer
from sandlot_shared.domain.replica.decisions import Receive, TakeOver
from sandlot_shared.domain.replica.state import Replica, holding_of, replica_id_of
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store.log import imported, retention
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import replicas, sandboxes
from sandlot_shared.store.projections.replicas import REPLICAS
from sandlot_shared.store.state import belongings, erasures, ownership, progress, variables
from sandlot_shared.store.statements import Statement

# How long the owner's question about a move waits for the copy's end.
_LONG_POLL_S = 1.0
_PROGRESS_HOLDS = timedelta(seconds=10)
_POLL_EVERY_S = 2.0
_AUDIT_EVERY_S = 3600.0
_PAGE = 100


def serve(backend: Backend) -> None:
    replication.REFRESH.serve(backend.peers, partial(_answer, backend))
    admission.serve(backend)


async def run(backend: Backend) -> None:
    async def take_over_lost() -> None:
        for region in list(backend.fence.lost):
            await take_over(backend, region)

    async def audit_when_due() -> None:
        for owner in backend.peers.others:
            if owner not in backend.peers.reachable:
                next_audit.pop(owner, None)
            elif owner not in next_audit or time.monotonic() >= next_audit[owner]:
                await _audit(backend, owner)
                next_audit[owner] = time.monotonic() + _AUDIT_EVERY_S

    next_audit: dict[str, float] = {}
    if backend.peers.others:
        await asyncio.gather(
            PeriodicTask("takeovers", take_over_lost, _POLL_EVERY_S).run(),
            PeriodicTask("replicas' audit", audit_when_due, _POLL_EVERY_S).run(),
        )


async def refresh(backend: Backend, owner: str, sandbox_id: str) -> Replica | None:
    """Brings the replica in line with the owner's present offer. It is safe to repeat."""
    store, subject = backend.store, Subject(sandbox_id, backend.store.region)
    parcel = await replication.PARCEL.ask(backend.peers, owner, subject)
    offer, replica_id = parcel.offer, replica_id_of(sandbox_id)
    if (before := await REPLICAS.load(store, replica_id)) is None:
        if not offer.original and await erasures.among(store, [offer.tenant_id]):
            return None  # Nothing may be written for it, yet the owner must hear that none is kept.
        await retention.reopen(store, replica_id)
    if offer.handover and before and before.copy and offer.stamp > before.stamp:
        return await _arrive(backend, owner, offer, before)
    receive, alongside = Receive(offer, store.region, new_id(Kind.OPERATION, store.region)), []
    if original := offer.original:
        # After a restore from a backup, this region may still take the sandbox for its own.
        claim = Claim(sandbox_id, offer.tenant_id, offer.stamp.ownership_epoch, owner)
        await backend.fence.give_up(claim)
        await admission.check(backend, offer.tenant_id, sandbox_id, original)
        key = backend.encryption_key
        await belongings.adopt_secrets(store, key, offer.tenant_id, parcel.secrets)
        alongside += variables.save(key, replica_id, parcel.env)
        alongside += variables.save(key, receive.operation_id, parcel.source_keys)
    change = await append(store, REPLICAS, replica_id, receive, alongside=alongside)
    if change.events and receive.operation_id not in change.operations:
        await variables.discard(store, receive.operation_id)
    if offer.original and offer.stamp == change.state.stamp:
        await _import_history(backend, owner, subject)
    return change.state


async def take_over(backend: Backend, lost_region: str) -> None:
    """Makes sandboxes of the lost region's replicas."""
    store, last_id = backend.store, ""
    while page := await replicas.of_region(store, lost_region, last_id, _PAGE):
        for replica in page:
            if replica.operations and not replica.copy:
                continue  # Its first copy may yet succeed, if the bucket has survived.
            command = TakeOver(lost_region, store.region, await _taken_names(backend, replica))
            guards, alongside = (
                [ownership.is_lost(lost_region)],
                await _for_arrival(backend, replica),
            )
            with suppress(RequestError):  # The region is back, or a name has just been taken.
                await append(
                    store, REPLICAS, replica.id, command, guards=guards, alongside=alongside
                )
        last_id = page[-1].id


async def _answer(backend: Backend, subject: Subject) -> Receipt:
    store, sandbox_id = backend.store, subject.sandbox_id
    with backend.event_waiters.watch(replica_id_of(sandbox_id)) as changed:
        replica = await refresh(backend, subject.asker, sandbox_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONG_POLL_S):
                while replica and _is_copying_for_move(replica):
                    await changed.wait()
                    changed.clear()
                    replica = await REPLICAS.load(store, replica.id) or replica
    so_far = None
    active = replica.active if replica else None
    if active and await progress.updated_within(store, active.id, _PROGRESS_HOLDS):
        so_far = await progress.read(store, active.id)
    claim = None
    if own := await sandboxes.SANDBOXES.load(store, sandbox_id):
        owner = own.departure or own
        claim = Claim(own.id, own.tenant_id, owner.ownership_epoch, owner.region)
    return Receipt(holding_of(replica), claim, so_far)


def _is_copying_for_move(replica: Replica) -> bool:
    return bool(replica.operations and replica.original and replica.original.is_moving)


async def _arrive(backend: Backend, owner: str, offer: Offer, replica: Replica) -> Replica:
    """The owner has committed the move, so what it has of the sandbox no longer changes."""
    store, peers, key = backend.store, backend.peers, backend.encryption_key
    subject, last_id = Subject(offer.sandbox_id, store.region), ""
    await _import_history(backend, owner, subject)
    while page := await replication.RECORD.ask(peers, owner, (subject, last_id)):
        await belongings.import_entries(store, key, offer.tenant_id, offer.sandbox_id, page)
        last_id = page[-1].id
    brought = belongings.adopt(
        offer.sandbox_id, await replication.BELONGINGS.ask(peers, owner, subject)
    )
    alongside = [*brought, *await _for_arrival(backend, replica)]
    receive = Receive(offer, store.region, "", await _taken_names(backend, replica))
    crash_point("api.move.arriving")
    change = await append(store, REPLICAS, replica.id, receive, alongside=alongside)
    crash_point("api.move.arrived")
    return change.state


async def _for_arrival(backend: Backend, replica: Replica) -> list[Statement]:
    store, key, sandbox_id = backend.store, backend.encryption_key, replica.sandbox_id
    if replica.copy is None:
        return []
    await retention.reopen(store, sandbox_id)
    env = await variables.load_env(store, key, replica.id)
    return [belongings.claim_commands(sandbox_id), *variables.save(key, sandbox_id, env)]


async def _taken_names(backend: Backend, replica: Replica) -> admission.TakenNames:
    if replica.original is None:
        raise RequestError(Code.UNAVAILABLE, f"sandbox {replica.sandbox_id} has no replica here")
    return await admission.taken_names(backend.store, replica.tenant_id, replica.original.spec)


async def _import_history(backend: Backend, owner: str, subject: Subject) -> None:
    store, has_more = backend.store, True
    position = await imported.read_up_to(store, subject.sandbox_id, owner)
    while has_more:
        page, has_more = await replication.HISTORY.ask(backend.peers, owner, (subject, position))
        if page:
            await imported.add(store, subject.sandbox_id, owner, page)
            position = page[-1].position


async def _audit(backend: Backend, owner: str) -> None:
    """An owner no longer talks to a region that it has declared lost, nor knows of a restore."""
    last_id = ""
    while page := await replicas.of_region(backend.store, owner, last_id, _PAGE):
        for replica in page:
            if owner in backend.peers.reachable:
                with suppress(RequestError):
                    await refresh(backend, owner, replica.sandbox_id)
        last_id = page[-1].id
