"""The projection of snapshots."""

from datetime import datetime

import msgspec

from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Snapshot
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.views import describe_snapshot
from sandlot_shared.store import sandboxes
from sandlot_shared.store.conditions import Conditions
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection

_decoder = msgspec.json.Decoder(wire.SnapshotInfo)


async def write(connection: Connection, before: Sandbox | None, after: Sandbox) -> None:
    old, new = rows(before), rows(after)
    if dropped := list(old.keys() - new.keys()):
        await connection.execute("DELETE FROM snapshots WHERE id = ANY($1)", dropped)
    for snapshot_id, (name, snapshot) in new.items():
        if old.get(snapshot_id) != (name, snapshot):
            await connection.execute(
                """
                INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6)
                ON CONFLICT (id) DO UPDATE SET created_at = $5, document = $6
                """,
                snapshot_id,
                after.tenant_id,
                after.id,
                name,
                snapshot.created_at if snapshot else None,
                describe_snapshot(after, snapshot) if snapshot else None,
            )


async def resolve(store: Store, tenant_id: str, reference: str) -> tuple[Sandbox, Snapshot]:
    """A tenant's snapshot by id, name or id prefix, with the sandbox whose stream holds it."""
    own = "tenant_id = $1 AND created_at IS NOT NULL AND"
    found = (
        await _select(store, f"{own} id = $2", tenant_id, reference)
        or await _select(store, f"{own} name = $2", tenant_id, reference)
        or await _select(store, f"{own} id >= $2 AND id < $2 || '~' LIMIT 2", tenant_id, reference)
    )
    if len(found) > 1:
        raise Refusal(Code.INVALID_REQUEST, f"more than one snapshot id starts with {reference}")
    if found:
        holder = await sandboxes.load(store, found[0].sandbox_id)
        for snapshot in holder.snapshots:
            if snapshot.id == found[0].id:
                return holder, snapshot
    raise Refusal(Code.NOT_FOUND, f"there is no snapshot {reference}")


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
    """Newest first. `with_versions` adds the templates' versions that were taken of a sandbox."""
    where = Conditions()
    where.add("tenant_id = {} AND created_at IS NOT NULL", tenant_id)
    if with_versions:
        where.add(
            "NOT EXISTS (SELECT FROM sandboxes WHERE sandboxes.id = sandbox_id"
            " AND sandboxes.document->'spec'->'is_builder' = 'true')"
        )
    else:
        where.add("document->>'kind' <> 'template'")
    where.add("sandbox_id = {}", sandbox_id)
    own_name = "CASE document->>'kind' WHEN 'template' THEN document->>'template' ELSE name END"
    where.add(f"{own_name} = {{}}", name)
    return await _select(store, where.page(before, limit), *where.values)


def rows(sandbox: Sandbox | None) -> dict[str, tuple[str | None, Snapshot | None]]:
    rows: dict[str, tuple[str | None, Snapshot | None]] = {}
    if sandbox:
        for pending in sandbox.operations:
            if pending.kind == "snapshot":
                rows[sibling_id(Kind.SNAPSHOT, pending.id)] = pending.options.name, None
        rows |= {snapshot.id: (snapshot.name, snapshot) for snapshot in sandbox.snapshots}
    return rows


async def _select(store: Store, clause: str, *values: object) -> list[wire.SnapshotInfo]:
    rows = await store.pool.fetch(f"SELECT document FROM snapshots WHERE {clause}", *values)
    return [_decoder.decode(row["document"]) for row in rows]
