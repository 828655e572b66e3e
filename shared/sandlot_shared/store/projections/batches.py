"""The projection of batches."""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec

from sandlot_shared.domain.batch import Batch, Command, decide, evolve
from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.events import Event
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.projections import queue
from sandlot_shared.store.state import variables
from sandlot_shared.store.statements import Statement

_decode = msgspec.json.Decoder(Batch).decode

_UPSERT = """
    INSERT INTO batches (id, tenant_id, is_running, document) VALUES ($1, $2, $3, $4)
    ON CONFLICT (id) DO UPDATE SET (is_running, document) = ($3, $4)
"""


class BatchAggregate(Aggregate[Batch]):
    kind = Kind.BATCH
    tables = ("batches",)

    async def load(self, store: Store, resource_id: str) -> Batch | None:
        query = "SELECT document FROM batches WHERE id = $1"
        document = await store.pool.fetchval(query, resource_id)
        return _decode(document) if document else None

    async def decide(
        self, store: Store, state: Batch | None, command: Command, now: datetime
    ) -> Decision:
        return decide(state, command, now)

    def evolve(self, state: Batch | None, event: Event, at: datetime) -> Batch:
        return evolve(state, event, at)

    def rows(self, before: Batch | None, after: Batch) -> list[Statement]:
        ended = {each.id for each in before.operations if not after.active} if before else set()
        return [
            Statement(_UPSERT, (after.id, after.tenant_id, after.active is not None, after)),
            *queue.planned_rows(after.tenant_id, _children(before), _children(after)),
            # Like a fork, it holds its children's variables under its operation's id.
            *variables.erase(ended),
        ]

    def places_wanted(self, before: Batch | None, after: Batch) -> int:
        return len(_children(after) - _children(before))


BATCHES = BatchAggregate()


async def running(store: Store) -> list[Batch]:
    rows = await store.pool.fetch("SELECT document FROM batches WHERE is_running")
    return [_decode(row[0]) for row in rows]


async def children_with(store: Store, tenant_id: str, metadata: Mapping[str, str]) -> list[str]:
    """Of the tenant's running batches that give their sandboxes all of this metadata."""
    query = "SELECT document FROM batches WHERE is_running AND tenant_id = $1"
    found = (_decode(row[0]).options for row in await store.pool.fetch(query, tenant_id))
    return [
        child
        for options in found
        if options and metadata.items() <= options.child_spec.metadata.items()
        for child in options.children
    ]


async def has_yet_to_create(store: Store, children: Sequence[str]) -> bool:
    query = """
        SELECT EXISTS (
            SELECT FROM planned_children AS child
            WHERE id = ANY($1) AND NOT EXISTS (SELECT FROM sandboxes WHERE id = child.id)
        )
    """
    return bool(await store.pool.fetchval(query, children))


def _children(batch: Batch | None) -> set[str]:
    return set(batch.options.children) if batch and batch.options else set()
