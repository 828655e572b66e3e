"""Reads operations from their projection."""

from collections.abc import Sequence
from operator import itemgetter

import msgspec

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.protocol import wire
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import history, imported
from sandlot_shared.store.paging import Batch, Conditions, batch_of, within_bytes

_decode = msgspec.json.Decoder(wire.Operation).decode

# Two orders for one join, each fixed by its LIMIT. The planner has no statistics on a document's
# fields, so it would walk a tenant's whole history to find the few operations that still run.
_FROM_OPERATIONS = """
    operations, LATERAL (
        SELECT position FROM events
        WHERE operation_id = operations.id AND type = 'operation.requested' AND position > 0 LIMIT 1
    ) AS request
"""
_FROM_REQUESTS = """
    events JOIN LATERAL (SELECT document FROM operations WHERE id = operation_id LIMIT 1) AS found
        ON type = 'operation.requested' AND position > 0
"""


async def load(store: Store, tenant_id: str, operation_id: str) -> wire.Operation:
    document = await store.pool.fetchval(
        "SELECT document FROM operations WHERE id = $1 AND tenant_id = $2", operation_id, tenant_id
    )
    if document is not None:
        return _decode(document)
    for _, operation in await imported.operations(store, tenant_id, 1, operation_id=operation_id):
        return operation
    raise RequestError(Code.NOT_FOUND, f"there is no operation {operation_id}")


async def load_many(store: Store, operation_ids: Sequence[str]) -> list[wire.Operation]:
    """Of any tenant, leaving out those that do not exist."""
    query = "SELECT document FROM operations WHERE id = ANY($1)"
    return [_decode(row[0]) for row in await store.pool.fetch(query, operation_ids)]


async def search(
    store: Store,
    tenant_id: str,
    *,
    limit: int,
    before: int | None = None,
    kinds: Sequence[str] = (),
    states: Sequence[str] = (),
    target_id: str | None = None,
) -> Batch[tuple[int, wire.Operation]]:
    """Newest first, each with the position of its `operation.requested` event as its cursor."""
    await history.number_committed(store, tenant_id)
    wants_unfinished = bool(states) and set(states) <= {"queued", "running"}
    where = Conditions()
    where.add("tenant_id = {}", tenant_id)
    where.add("position < {}", before)
    where.add(f"NOT starts_with(document->>'target_id', '{Kind.FILE_SERVER}')")
    where.add("document->>'kind' = ANY({})", list(kinds) or None)
    where.add("document->>'state' = ANY({})", list(states) or None)
    where.add("document->>'target_id' = {}", target_id)
    if wants_unfinished:
        where.add("document->>'finished_at' IS NULL")  # The condition of the partial index.
    source = _FROM_OPERATIONS if wants_unfinished or target_id else _FROM_REQUESTS
    query = f"""
        SELECT position, document FROM {source} WHERE {where}
        ORDER BY position DESC LIMIT {limit + 1:d}
    """
    query = within_bytes(query, "position DESC", "document", wire.MAX_PAGE_BYTES)
    rows = await store.pool.fetch(query, *where.values)
    own = batch_of(rows, limit, lambda row: (row[0], _decode(row[1])))
    if target_id is None or wants_unfinished:
        return own
    elsewhere = await imported.operations(
        store, tenant_id, limit + 1, target_id=target_id, before=before, kinds=kinds, states=states
    )
    # What is older than a page that was cut short belongs to the next page.
    floor = own[-1][0] if own.has_more else 0
    merged = sorted(
        (*own, *(e for e in elsewhere if e[0] > floor)), key=itemgetter(0), reverse=True
    )
    return Batch(merged[:limit], own.has_more or len(merged) > limit)
