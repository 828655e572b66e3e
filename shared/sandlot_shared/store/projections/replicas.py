"""The projection of replicas."""

from datetime import datetime

import msgspec

from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Event
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.domain.replica.decisions import Command, decide
from sandlot_shared.domain.replica.state import Replica, evolve
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.state import variables
from sandlot_shared.store.statements import Statement

_decode = msgspec.json.Decoder(Replica).decode

_UPSERT = """
    INSERT INTO replicas (id, tenant_id, region, is_moving, is_copying, document)
    VALUES ($1, $2, $3, $4, $5, $6)
    ON CONFLICT (id) DO UPDATE SET (region, is_moving, is_copying, document) = ($3, $4, $5, $6)
"""


class ReplicaAggregate(Aggregate[Replica]):
    kind = Kind.REPLICA
    tables = ("replicas",)

    async def load(self, store: Store, resource_id: str) -> Replica | None:
        return next(iter(await _select(store, "id = $1", resource_id)), None)

    async def decide(
        self, store: Store, state: Replica | None, command: Command, now: datetime
    ) -> Decision:
        return decide(state, command, now)

    def evolve(self, state: Replica | None, event: Event, at: datetime) -> Replica:
        return evolve(state, event, at)

    def rows(self, before: Replica | None, after: Replica) -> list[Statement]:
        original = after.original
        listed = (original.region, original.is_moving) if original else (None, False)
        return [
            Statement(_UPSERT, (after.id, after.tenant_id, *listed, bool(after.operations), after)),
            *variables.erase(_env_holders(before) - _env_holders(after)),
        ]

    def explain(self, constraint: str | None, state: Replica) -> RequestError | None:
        if constraint in ("sandboxes_name", "volumes_name", "region_is_lost"):
            return RequestError(Code.UNAVAILABLE, f"sandbox {state.sandbox_id} has yet to arrive")
        return None


REPLICAS = ReplicaAggregate()


async def copying(store: Store) -> list[Replica]:
    return await _select(store, "is_copying")


async def of_region(store: Store, region: str, after_id: str, limit: int) -> list[Replica]:
    """The replicas of one region's sandboxes, by id."""
    return await _select(
        store, "region = $1 AND id > $2 ORDER BY id LIMIT $3", region, after_id, limit
    )


async def count_by_region(store: Store) -> dict[str, int]:
    """Of those that have a whole copy."""
    query = """
        SELECT region, count(*) FROM replicas
        WHERE region IS NOT NULL AND document->>'copy' IS NOT NULL GROUP BY 1
    """
    return {row[0]: row[1] for row in await store.pool.fetch(query)}


def _env_holders(replica: Replica | None) -> set[str]:
    """It holds the sandbox's variables, and each copy the keys of its source."""
    if replica is None or replica.original is None:
        return set()
    return {replica.id, *(each.id for each in replica.operations)}


async def _select(store: Store, clause: str, *values: object) -> list[Replica]:
    rows = await store.pool.fetch(f"SELECT document FROM replicas WHERE {clause}", *values)
    return [_decode(row[0]) for row in rows]
