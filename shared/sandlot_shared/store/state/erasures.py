"""The erasure of tenants: its record, and the deletion of their rows.

An erasure has three steps, each of which can be repeated. `begin` shuts the tenant out. Once the
scheduler has ended its sandboxes and operations, `purge` deletes its rows and its data key in one
transaction. Last, a snapshotter deletes its folder in the object store.
"""

from collections.abc import Sequence
from datetime import timedelta

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.transfers import Erased
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit, history
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.projections import metering

_RESEND_AFTER = timedelta(seconds=30)
_ACTIVITY_AT_ONCE = 10_000
# A large tenant's rows take longer to delete than a query is usually given.
_DELETE_TIMEOUT_S = 3600

_OWN = "tenant_id = $1"
_SANDBOXES = f"SELECT id FROM sandboxes WHERE {_OWN}"
# Each table's rows of a tenant, in the order of their deletion. Other tables follow by cascade.
# Resources come before events, so an append that holds a resource's row ends before its events go.
ROWS = {
    "commands": f"sandbox_id IN ({_SANDBOXES})",
    "command_records": _OWN,
    "dropped_commands": f"sandbox_id IN ({_SANDBOXES})",
    "unsaved_changes": f"sandbox_id IN ({_SANDBOXES})",
    "fork_children": f"sandbox_id IN ({_SANDBOXES})",
    "sandbox_env": f"sandbox_id IN ({_SANDBOXES} UNION ALL SELECT id FROM replicas WHERE {_OWN})",
    "transfer_progress": f"operation_id IN (SELECT id FROM operations WHERE {_OWN})",
    "layer_uses": f"""holder_id IN (
        {_SANDBOXES} UNION ALL SELECT id FROM snapshots WHERE {_OWN}
        UNION ALL SELECT id FROM volumes WHERE {_OWN} UNION ALL SELECT id FROM replicas WHERE {_OWN}
    )""",
    "capacity": "holder = 'tenant ' || $1",
    **dict.fromkeys(
        ("sandboxes", "snapshots", "templates", "volumes", "batches", "operations", "queue"), _OWN
    ),
    **dict.fromkeys(("replicas", "replications", "sandbox_claims", "imported_events"), _OWN),
    **dict.fromkeys(("planned_children", "released_layers", "idempotency_keys"), _OWN),
    **dict.fromkeys(("activity", "events", "secrets", "staged", "webhooks", "api_keys"), _OWN),
    **dict.fromkeys(("data_keys", "clear_layers", *metering.TABLES), _OWN),
    **dict.fromkeys(("sync_log", "key_revocations", "foreign_versions", "shared_tags"), _OWN),
    "tenants": "id = $1",
}

_LEFT = """
    (SELECT count(*) FROM sandboxes WHERE tenant_id = {0} AND state <> 'deleted') AS sandboxes,
    (
        SELECT count(*) FROM operations WHERE tenant_id = {0} AND document->>'finished_at' IS NULL
    ) AS operations
"""
# A backup that is running, or has no copy of the layers, would not be whole without the store.
_KEEPS_BYTES = """
    coalesce(pauses_collection_until > now(), false) OR (
        (backups.finished_at IS NULL OR NOT has_layers) AND EXISTS (
            SELECT FROM backup_layers
            WHERE backup_id = backups.id AND backup_layers.tenant_id = erasures.tenant_id
        )
    )
"""
_HOLDING = "backups WHERE erasures.tenant_id = ANY(tenant_ids)"
_IS_KEPT = f"EXISTS (SELECT FROM {_HOLDING} AND ({_KEEPS_BYTES}))"
_INFO = f"""
    SELECT to_jsonb(info) FROM (
        SELECT tenant_id AS id, name, requested_at AS created_at, finished_at, error,
            CASE WHEN finished_at IS NOT NULL THEN 'done' WHEN purged_at IS NULL THEN 'stopping'
                WHEN {_IS_KEPT} THEN 'waiting_for_backups' ELSE 'deleting_bytes' END AS stage,
            {_LEFT.format("erasures.tenant_id")},
            ARRAY(
                SELECT jsonb_build_object(
                    'id', id, 'location', location, 'keeps_bytes', {_KEEPS_BYTES}
                )
                FROM {_HOLDING} ORDER BY started_at
            ) AS backups,
            ARRAY(
                SELECT id FROM workers
                WHERE live_until < least(now(), purged_at + interval '1 minute') ORDER BY id
            ) AS absent_workers
        FROM erasures WHERE tenant_id = coalesce($1, tenant_id)
    ) AS info
"""


async def begin(store: Store, tenant_id: str, actor: str | None = None) -> None:
    """Shuts the tenant out and frees its name. It does nothing if that has happened already."""
    async with store.pool.acquire() as connection, connection.transaction():
        name = await connection.fetchval(
            """
            INSERT INTO erasures (tenant_id, name, actor) SELECT id, name, $2 FROM tenants
            WHERE id = $1 ON CONFLICT DO NOTHING RETURNING name
            """,
            *(tenant_id, actor),
        )
        if name is None:
            return
        for statement in (
            "UPDATE tenants SET name = 'erasing ' || id, stream = NULL WHERE id = $1",
            # The schedulers delete a revoked reader's JetStream stream.
            """
            INSERT INTO revocations (kind, name)
            SELECT 'reader', coalesce(stream_reader, id) FROM tenants WHERE id = $1
            ON CONFLICT DO NOTHING
            """,
            f"UPDATE api_keys SET revoked_at = now() WHERE {_OWN} AND revoked_at IS NULL",
            f"DELETE FROM webhooks WHERE {_OWN}",
        ):
            await connection.execute(statement, tenant_id)
        # Only an erasure in the tenant's home region reaches the others.
        if region_of(tenant_id, Kind.TENANT) == store.region:
            text, values = sync_log.added(audit.OPERATOR, "erasure", [tenant_id])
            await connection.execute(text, *values)
        started = events.TenantRemovalStarted(tenant_id, name)
        text, values = audit.record(audit.OPERATOR, started, actor)
        await connection.execute(text, *values)


async def describe(store: Store, tenant_id: str) -> wire.ErasureInfo:
    if found := await list_erasures(store, tenant_id):
        return found[0]
    raise RequestError(Code.NOT_FOUND, f"there is no erasure of a tenant with the id {tenant_id}")


async def list_erasures(store: Store, tenant_id: str | None = None) -> list[wire.ErasureInfo]:
    rows = await store.pool.fetch(_INFO, tenant_id)
    return [msgspec.json.decode(row[0], type=wire.ErasureInfo) for row in rows]


async def tenant_ids(store: Store) -> set[str]:
    """Of the tenants that are being erased, or have been."""
    return {row[0] for row in await store.pool.fetch("SELECT tenant_id FROM erasures")}


async def among(store: Store, ids: Sequence[str]) -> list[str]:
    """Those that are erased. The empty id is for data of unknown owner, which any erasure takes."""
    if not ids:
        return []
    query = """
        SELECT id FROM unnest($1::text[]) AS id
        WHERE EXISTS (SELECT FROM erasures WHERE tenant_id = id OR id = '')
    """
    return [row[0] for row in await store.pool.fetch(query, ids)]


async def stopping(store: Store) -> list[str]:
    rows = await store.pool.fetch("SELECT tenant_id FROM erasures WHERE purged_at IS NULL")
    return [row[0] for row in rows]


async def purge(store: Store, tenant_id: str) -> bool:
    """Deletes the tenant's rows, unless it still has a sandbox or an unfinished operation."""
    left = f"SELECT {_LEFT.format('$1')}"
    if any(await store.pool.fetchrow(left, tenant_id) or ()):
        return False
    # The relay would otherwise wait for this transaction's rows, and hold up every tenant's events.
    await history.number_committed(store, tenant_id)
    await _delete_activity(store, tenant_id)
    async with store.pool.acquire() as connection, connection.transaction():
        # A rebuild takes these two locks in the same order.
        await connection.execute("LOCK TABLE events IN ROW EXCLUSIVE MODE")
        lock = "SELECT pg_advisory_xact_lock(hashtext('sandlot.erasure'), hashtext($1))"
        await connection.execute(lock, tenant_id)
        if any(await connection.fetchrow(left, tenant_id) or ()):
            return False
        mark = f"""
            UPDATE erasures SET purged_at = coalesce(purged_at, now()) WHERE {_OWN} RETURNING true
        """
        if not await connection.fetchval(mark, tenant_id):
            return False
        await _delete_rows(connection, tenant_id)
    return True


async def claim_due(store: Store) -> list[str]:
    """The tenants whose bytes are to be deleted now. Each is due again unless a report comes."""
    rows = await store.pool.fetch(
        f"""
        UPDATE erasures SET due_at = now() + $1::interval
        WHERE purged_at IS NOT NULL AND due_at <= now() AND NOT {_IS_KEPT} RETURNING tenant_id
        """,
        _RESEND_AFTER,
    )
    return [row[0] for row in rows]


async def record_erased(store: Store, report: Erased, recheck_after: timedelta) -> None:
    """Finishes the erasure, and has it checked once more when no late write can come any more."""
    tenant_id = report.tenant_id
    is_awaited = f"{_OWN} AND purged_at IS NOT NULL AND due_at IS NOT NULL"
    if report.error:
        note = f"UPDATE erasures SET error = $2 WHERE {is_awaited}"
        await store.pool.execute(note, tenant_id, report.error)
        return
    async with store.pool.acquire() as connection, connection.transaction():
        query = f"SELECT name, actor, finished_at FROM erasures WHERE {is_awaited} FOR UPDATE"
        if (row := await connection.fetchrow(query, tenant_id)) is None:
            return
        # A request or a worker's activity that raced with the purge may have left a row.
        await _delete_rows(connection, tenant_id)
        await connection.execute(f"DELETE FROM backup_layers WHERE {_OWN}", tenant_id)
        await connection.execute(
            f"""
            UPDATE erasures SET error = NULL, finished_at = coalesce(finished_at, now()),
                due_at = CASE WHEN purged_at + $2::interval > now() THEN purged_at + $2 END
            WHERE {_OWN}
            """,
            *(tenant_id, recheck_after),
        )
        if row["finished_at"] is None:
            removed = events.TenantRemoved(tenant_id, row["name"])
            text, values = audit.record(audit.OPERATOR, removed, row["actor"])
            await connection.execute(text, *values)


async def prune_removed_streams(store: Store) -> None:
    """They are kept while any worker is away, since it may come back with one of their VMs."""
    await store.pool.execute(
        """
        DELETE FROM removed_streams WHERE removed_at < now() - interval '1 day'
            AND NOT EXISTS (SELECT FROM workers WHERE lost OR live_until < now())
        """
    )


async def _delete_activity(store: Store, tenant_id: str) -> None:
    """Most of a tenant's rows are activity. Deleting that first keeps the transaction short."""
    batch = f"SELECT id FROM activity WHERE {_OWN} AND position > 0 LIMIT {_ACTIVITY_AT_ONCE}"
    delete = f"DELETE FROM activity WHERE id IN ({batch})"
    while await store.pool.execute(delete, tenant_id) != "DELETE 0":
        pass


async def _delete_rows(connection: Connection, tenant_id: str) -> None:
    await metering.lock(connection, tenant_id)
    remember = f"INSERT INTO removed_streams {_SANDBOXES} ON CONFLICT DO NOTHING"
    await connection.execute(remember, tenant_id)
    for table, condition in ROWS.items():
        delete = f"DELETE FROM {table} WHERE {condition}"
        await connection.execute(delete, tenant_id, timeout=_DELETE_TIMEOUT_S)
