"""Reads sandboxes and operations from their projections."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.ids import Kind, is_id
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.state import Stage
from sandlot_shared.messages import Phase, Report
from sandlot_shared.store.conditions import Conditions
from sandlot_shared.store.database import Store

decode = msgspec.json.Decoder(Sandbox).decode
_operation_decoder = msgspec.json.Decoder(wire.Operation)


async def load(store: Store, sandbox_id: str) -> Sandbox:
    found = await _select(store, "id = $1", sandbox_id)
    if not found:
        raise _not_found(sandbox_id)
    return found[0]


async def resolve(store: Store, tenant_id: str, reference: str) -> Sandbox:
    """Find a tenant's sandbox by id, else by name or id prefix among those not deleted."""
    own = "tenant_id = $1 AND"
    if is_id(reference, Kind.SANDBOX) and (
        found := await _select(store, f"{own} id = $2", tenant_id, reference)
    ):
        return found[0]
    live = f"{own} state <> 'deleted' AND"
    found = await _select(store, f"{live} name = $2", tenant_id, reference) or await _select(
        store, f"{live} id >= $2 AND id < $2 || '~' LIMIT 2", tenant_id, reference
    )
    if not found:
        raise _not_found(reference)
    if len(found) > 1:
        raise Refusal(Code.INVALID_REQUEST, f"more than one sandbox id starts with {reference}")
    return found[0]


async def search(
    store: Store,
    tenant_id: str,
    *,
    limit: int,
    before: tuple[datetime, str] | None = None,
    states: Sequence[str] = (),
    name: str | None = None,
    metadata: dict[str, str] | None = None,
    include_deleted: bool = False,
    template: str | None = None,
    created_since: datetime | None = None,
    oldest_first: bool = False,
) -> list[Sandbox]:
    """Newest first, by default. `before` is the last of the page before."""
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add("document->'spec'->>'is_builder' IS DISTINCT FROM 'true'")
    where.add("state = ANY({})", list(states) or None)
    where.add("name = {}", name)
    where.add("{} IN (document->'spec'->>'template', document->'spec'->>'snapshot_id')", template)
    where.add("created_at >= {}", created_since)
    where.add("metadata @> {}", metadata or None)
    if not include_deleted and "deleted" not in states:
        where.add("state <> 'deleted'")
    return await _select(store, where.page(before, limit, oldest_first), *where.values)


async def count_waiting(store: Store) -> int:
    query = "SELECT count(*) FROM sandboxes WHERE waiting_since IS NOT NULL"
    return int(await store.pool.fetchval(query))


async def metadata_of(store: Store, sandbox_ids: Sequence[str]) -> dict[str, dict[str, str]]:
    query = "SELECT id, metadata FROM sandboxes WHERE id = ANY($1)"
    return {e[0]: msgspec.json.decode(e[1]) for e in await store.pool.fetch(query, sandbox_ids)}


async def active_since(store: Store, moment: datetime) -> list[Sandbox]:
    """Those whose active operation entered its stage before `moment`."""
    return await _select(store, "active_since <= $1", moment)


async def at_stage(store: Store, *stages: Stage) -> list[Sandbox]:
    return await _select(store, "stage = ANY($1)", stages)


async def due(store: Store, moment: datetime) -> list[Sandbox]:
    """Those with a timer that has run out."""
    return await _select(store, "due_at <= $1", moment)


async def live(store: Store) -> list[Sandbox]:
    """Of every tenant, those that hold a worker or wait for one."""
    return await _select(store, "reserved_on IS NOT NULL OR waiting_since IS NOT NULL")


async def callable_ids(store: Store) -> list[str]:
    """Of every tenant, those that run or that a call would wake."""
    rows = await store.pool.fetch(
        """
        SELECT id FROM sandboxes WHERE state = 'running'
            OR state = 'suspended' AND document->'spec'->'timers'->'auto_wake' = 'true'
        ORDER BY state, created_at DESC
        """
    )
    return [row[0] for row in rows]


async def builders(store: Store, tenant_id: str, template: str, limit: int) -> list[Sandbox]:
    """The sandboxes that have built this template or are at it, newest first."""
    where = "tenant_id = $1 AND document->'spec' @> $2 ORDER BY created_at DESC LIMIT $3"
    return await _select(store, where, tenant_id, {"is_builder": True, "template": template}, limit)


async def reserved_on(store: Store, worker_id: str) -> list[Sandbox]:
    return await _select(store, "reserved_on = $1", worker_id)


async def at_odds(store: Store, worker_id: str, holdings: Sequence[Report]) -> list[Sandbox]:
    """Of those that the record puts on a worker or that it holds, all that may need a step."""
    return await _select(
        store,
        """
        id = ANY(ARRAY(
            SELECT id FROM unnest($2::text[], $3::text[], $4::float8[]) AS held (id, mark, idle_s)
            WHERE (
                SELECT at_rest IS DISTINCT FROM mark OR idle_s >= idle_timeout_s
                FROM sandboxes WHERE sandboxes.id = held.id
            )
            UNION ALL
            SELECT id FROM sandboxes WHERE reserved_on = $1 AND id <> ALL($2)
        ))
        """,
        worker_id,
        [each.sandbox_id for each in holdings],
        [_mark(worker_id, each.rank, each.phase) for each in holdings],
        [each.idle_s for each in holdings],
    )


def mark_at_rest(sandbox: Sandbox) -> str | None:
    if sandbox.operations or sandbox.worker_id is None:
        return None
    return _mark(sandbox.worker_id, (sandbox.epoch, sandbox.goal_version), sandbox.goal)


def _mark(worker_id: str, rank: tuple[int, int], phase: Phase) -> str:
    return f"{worker_id} {rank[0]} {rank[1]} {phase}"


async def operation(store: Store, tenant_id: str, operation_id: str) -> wire.Operation:
    document = await store.pool.fetchval(
        "SELECT document FROM operations WHERE id = $1 AND tenant_id = $2", operation_id, tenant_id
    )
    if document is None:
        raise Refusal(Code.NOT_FOUND, f"there is no operation {operation_id}")
    return _operation_decoder.decode(document)


async def operations(store: Store, operation_ids: Sequence[str]) -> list[wire.Operation]:
    """Those that exist."""
    query = "SELECT document FROM operations WHERE id = ANY($1)"
    return [
        _operation_decoder.decode(row[0]) for row in await store.pool.fetch(query, operation_ids)
    ]


async def _select(store: Store, clause: str, *values: object) -> list[Sandbox]:
    rows = await store.pool.fetch(f"SELECT document FROM sandboxes WHERE {clause}", *values)
    return [decode(row["document"]) for row in rows]


def _not_found(reference: str) -> Refusal:
    return Refusal(Code.NOT_FOUND, f"there is no sandbox {reference}")
