"""The one way to change a resource: load it, decide, and append the events with their projections.

The append names the version that it expects. If another writer came first, the unique key on
(stream, version) refuses it, and the command is decided again on the newer state.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic

import asyncpg
import tenacity

from sandlot_shared.domain.actors import Attribution
from sandlot_shared.domain.decider import FollowUp, R, fold
from sandlot_shared.domain.errors import Code, NoRoomYet, RequestError
from sandlot_shared.domain.events import Event, Recorded
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.retries import with_retries
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.log.commit import commit
from sandlot_shared.store.log.idempotency import KeyTaken
from sandlot_shared.store.projections import queue, writes
from sandlot_shared.store.projections.capacity import Overbooked
from sandlot_shared.store.state.workers import WorkerReturned
from sandlot_shared.store.statements import Statement


class VersionConflict(Exception):
    """Another writer appended to the stream first."""


_ON_CONFLICT = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type((VersionConflict, asyncpg.DeadlockDetectedError)),
    wait=tenacity.wait_random_exponential(0.001, max=0.05),
    stop=tenacity.stop_after_delay(20),
    reraise=True,
)


@dataclass
class Change(Generic[R]):
    """What one append did to one stream."""

    before: R | None
    state: R
    events: list[Event] = field(default_factory=list)
    actors: list[str | None] = field(default_factory=list)
    """The actor of each event."""
    operations: dict[str, wire.Operation] = field(default_factory=dict)
    """Each operation that the events touched, as they left it."""


async def append(
    store: Store,
    aggregate: Aggregate[R],
    resource_id: str,
    command: object,
    *,
    actor: str | None = None,
    loaded: R | None = None,
    is_new: bool = False,
    guards: Sequence[Statement] = (),
    alongside: Sequence[Statement] = (),
) -> Change[R]:
    """Carries out a command, with the follow-ups that it leads to, and publishes the events.

    `actor` is the id of the key whose call this is. The steps of an operation need none.
    `loaded` saves the first read, and so does `is_new` for a stream that has just been named.
    `guards` are SQL conditions that raise, and `alongside` writes state that no event holds. Both
    are part of the same transaction, if there is anything to record.
    """
    known: dict[str, Any] = {resource_id: loaded} if loaded or is_new else {}

    async def attempt() -> "Change[R]":  # Quoted, or it would be evaluated at each append.
        batch = _Batch(store, dict(known), Attribution(command, actor))
        known.clear()
        stream_ids = await batch.decide(aggregate, resource_id, command, actor)
        if resource_id not in batch.changes:
            raise RequestError(Code.NOT_FOUND, f"there is no {resource_id}")
        change: Change[R] = batch.changes[resource_id]
        if stream_ids:
            recorded = batch.recorded(stream_ids)
            with telemetry.span("store.append"), _violations_explained(aggregate, change.state):
                await batch.commit(recorded, guards, alongside)
        return change

    return await with_retries(_ON_CONFLICT, attempt)


class _Batch:
    """The changes of all the streams that one command reaches. They commit together."""

    def __init__(self, store: Store, known: dict[str, Any], attribution: Attribution) -> None:
        self._store = store
        self._attribution = attribution
        self._known = known
        self._now = datetime.now(UTC)
        self._aggregates: dict[str, Aggregate[Any]] = {}
        self.changes: dict[str, Change[Any]] = {}

    async def decide(
        self, aggregate: Aggregate[Any], resource_id: str, command: object, requester: str | None
    ) -> list[str]:
        """Returns the stream of each new event, in the order in which they are to be recorded."""
        if resource_id not in self._known:
            self._known[resource_id] = await aggregate.load(self._store, resource_id)
        before = self._known[resource_id]
        decision = await aggregate.decide(self._store, before, command, self._now)
        signed = self._attribution.signed(before, decision, requester)
        own = [(each, actor) for each, actor in signed if not isinstance(each, FollowUp)]
        events = [event for event, _ in own]
        if before or events:
            state, operations = fold(aggregate.evolve, before, ((e, self._now) for e in events))
            change = self.changes.setdefault(resource_id, Change(before, state))
            change.state = self._known[resource_id] = state
            change.events += events
            change.actors += [actor for _, actor in own]
            change.operations |= operations
            self._aggregates[resource_id] = aggregate
        # A follow-up may lead back to this stream, and must then see the events above.
        stream_ids = []
        for each, actor in signed:
            if isinstance(each, FollowUp):
                other = self._store.aggregates[kind_of(each.target_id)]
                stream_ids += await self.decide(other, each.target_id, each.command, actor)
            else:
                stream_ids.append(resource_id)
        return stream_ids

    def recorded(self, stream_ids: list[str]) -> list[Recorded]:
        """The new events, interleaved as in `stream_ids`.

        A follow-up that leads back to a stream is decided after all of that stream's earlier
        events. So each place takes its stream's next version, whichever decision made the place.
        """
        trace = telemetry.traceparent()
        by_stream: dict[str, deque[Recorded]] = {}
        for stream_id, count in Counter(stream_ids).items():
            change = self.changes[stream_id]
            state, signed = change.state, zip(change.events, change.actors, strict=True)
            tenant_id, subject = state.tenant_id, state.subject
            by_stream[stream_id] = deque(
                Recorded(0, stream_id, version, tenant_id, self._now, trace, event, subject, actor)
                for version, (event, actor) in enumerate(signed, state.version - count + 1)
            )
        return [by_stream[stream_id].popleft() for stream_id in stream_ids]

    async def commit(
        self, recorded: list[Recorded], guards: Sequence[Statement], alongside: Sequence[Statement]
    ) -> None:
        store, tenant_id = self._store, recorded[0].tenant_id
        changed = [
            (self._aggregates[k], change) for k, change in self.changes.items() if change.events
        ]
        places = sum(aggregate.places_wanted(c.before, c.state) for aggregate, c in changed)
        if places and store.queue_limit is not None:
            guards = [*guards, queue.limit_guard(tenant_id, places, store.queue_limit)]
        first, *others = (
            writes.rows(aggregate, change.before, change.state, change.operations.values())
            for aggregate, change in changed
        )
        await commit(store, recorded, guards, [[*alongside, *first], *others])


@contextmanager
def _violations_explained(aggregate: Aggregate[R], state: R) -> Iterator[None]:
    try:
        yield
    except (asyncpg.UniqueViolationError, asyncpg.CheckViolationError) as error:
        match error.constraint_name:
            case "events_stream_version":
                raise VersionConflict from None
            case "idempotency_keys_pkey":
                raise KeyTaken from None
            case "overbooked":
                raise Overbooked(str(error)) from None
            case "worker_is_lost":
                raise WorkerReturned from None
            case "layer_is_held":
                raise RequestError(Code.NOT_FOUND, "the snapshot has just been deleted") from None
            case "is_not_removed":
                raise RequestError(Code.NOT_FOUND, f"there is no {state.id}") from None
            case "queue_full":
                message = f"{error.message}; wait until some have started, or delete some"
                raise NoRoomYet(Code.TOO_MANY, message) from None
        if refusal := aggregate.explain(error.constraint_name, state):
            raise refusal from None
        raise
