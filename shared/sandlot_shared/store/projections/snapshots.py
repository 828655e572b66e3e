"""The projection of snapshots."""

from collections.abc import Mapping
from datetime import datetime

import msgspec

from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Event, Snapshot
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.domain.sandbox.draft import SnapshotRef
from sandlot_shared.domain.snapshot.decisions import Command, decide
from sandlot_shared.domain.snapshot.state import SnapshotState, describe_snapshot, evolve
from sandlot_shared.protocol import wire
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.paging import Conditions
from sandlot_shared.store.state import variables
from sandlot_shared.store.statements import Statement

decode = msgspec.json.Decoder(SnapshotState).decode

_UPSERT = """
    INSERT INTO snapshots (
        id, tenant_id, name, created_at, kind, sandbox_id, template_id, due_at, document
    )
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
    ON CONFLICT (id) DO UPDATE
    SET (name, created_at, kind, sandbox_id, template_id, due_at, document)
        = ($3, $4, $5, $6, $7, $8, $9)
"""


class SnapshotAggregate(Aggregate[SnapshotState]):
    kind = Kind.SNAPSHOT
    tables = ("snapshots",)

    async def load(self, store: Store, resource_id: str) -> SnapshotState | None:
        return next(iter(await _select(store, "id = $1", resource_id)), None)

    async def decide(
        self, store: Store, state: SnapshotState | None, command: Command, now: datetime
    ) -> Decision:
        return decide(state, command, now)

    def evolve(self, state: SnapshotState | None, event: Event, at: datetime) -> SnapshotState:
        return evolve(state, event, at)

    def rows(self, before: SnapshotState | None, after: SnapshotState) -> list[Statement]:
        listed: tuple[object, ...] = (None,) * 4
        due_at = after.operations[0].requested_at if after.operations else None
        if usable := after.usable:
            listed = usable.created_at, usable.kind, usable.sandbox_id, usable.template_id
            due_at = usable.expires_at
        ended = {each.id for each in before.operations} if before else set()
        return [
            Statement(_UPSERT, (after.id, after.tenant_id, after.name, *listed, due_at, after)),
            # A copy holds the key of its source for as long as it runs.
            *variables.erase(ended - {each.id for each in after.operations}),
        ]

    def explain(self, constraint: str | None, state: SnapshotState) -> RequestError | None:
        return name_taken(constraint)


SNAPSHOTS = SnapshotAggregate()


def reserve_names(
    tenant_id: str, before: Mapping[str, str], after: Mapping[str, str]
) -> list[Statement]:
    """Holds each name from the request of a snapshot on, so that a clash is refused at once."""
    statements = []
    if added := sorted(after.keys() - before.keys()):
        reserve = """
            INSERT INTO snapshots (tenant_id, id, name)
            SELECT $1, * FROM unnest($2::text[], $3::text[])
        """
        statements.append(Statement(reserve, (tenant_id, added, [after[each] for each in added])))
    if ended := sorted(before.keys() - after.keys()):
        release = "DELETE FROM snapshots WHERE id = ANY($1) AND document IS NULL"
        statements.append(Statement(release, (ended,)))
    return statements


def name_taken(constraint: str | None) -> RequestError | None:
    if constraint == "snapshots_name":
        return RequestError(Code.NAME_TAKEN, "name: another snapshot has this name")
    return None


async def resolve(store: Store, tenant_id: str, reference: str) -> Snapshot:
    """A tenant's snapshot by its id, its name or a prefix of its id."""
    own = "tenant_id = $1 AND created_at IS NOT NULL AND"
    found = (
        await _select(store, f"{own} id = $2", tenant_id, reference)
        or await _select(store, f"{own} name = $2", tenant_id, reference)
        or await _select(store, f"{own} id >= $2 AND id < $2 || '~' LIMIT 2", tenant_id, reference)
    )
    if len(found) > 1:
        message = f"more than one snapshot id starts with {reference}"
        raise RequestError(Code.INVALID_REQUEST, message)
    if not (found and found[0].usable):
        raise RequestError(Code.NOT_FOUND, f"there is no snapshot {reference}")
    return found[0].usable


async def search(
    store: Store,
    tenant_id: str,
    *,
    limit: int,
    before: tuple[datetime, str] | None,
    sandbox_id: str | None,
    name: str | None,
    with_versions: bool = False,
) -> list[wire.SnapshotInfo]:
    """Newest first. `with_versions` gives all that callers have taken of their sandboxes: it adds
    the templates' versions that were made so, and leaves checkpoints out.
    """
    where = Conditions()
    where.add("tenant_id = {} AND created_at IS NOT NULL", tenant_id)
    if with_versions:
        where.add("kind <> 'checkpoint' AND sandbox_id IS NOT NULL")
        where.add("coalesce(name, document->'snapshot'->>'template') = {}", name)
    else:
        where.add("kind <> 'template'")
        where.add("name = {}", name)
    where.add("sandbox_id = {}", sandbox_id)
    found = await _select(store, where.page(before, limit), *where.values)
    return [describe_snapshot(each.usable) for each in found if each.usable]


async def taken_of(store: Store, sandbox_id: str) -> list[SnapshotRef]:
    """A sandbox's manual snapshots and checkpoints, oldest first."""
    rows = await store.pool.fetch(
        """
        SELECT id, kind, document->'snapshot'->'layer'->>'id' FROM snapshots
        WHERE sandbox_id = $1 AND kind <> 'template' ORDER BY created_at, id
        """,
        sandbox_id,
    )
    return [SnapshotRef(*row) for row in rows]


async def due(store: Store, now: datetime) -> list[SnapshotState]:
    """Those that have expired, or are being copied."""
    return await _select(store, "due_at <= $1", now)


async def _select(store: Store, clause: str, *values: object) -> list[SnapshotState]:
    query = f"SELECT document FROM snapshots WHERE document IS NOT NULL AND {clause}"
    return [decode(row[0]) for row in await store.pool.fetch(query, *values)]
