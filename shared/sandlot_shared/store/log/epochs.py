"""Makes a database that was restored from a backup into a new epoch of its region.

The original went on after the backup, and gave out positions, versions and ranks that this copy
knows nothing of. The copy gets a new id, which workers and stores of the original do not accept,
and its positions jump past all that the original can have used.
"""

import secrets
from contextlib import suppress
from datetime import datetime

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel, Lose
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.domain.sandbox.state import CAPTURING
from sandlot_shared.protocol.subscriptions import MIN_RESTORED_POSITION
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.log.append import append
from sandlot_shared.store.state import backups
from sandlot_shared.store.statements import Statement

# The new positions start at the clock's count of microseconds. No region records a million events
# a second, so that is also past those of an earlier restore, even one of the same backup.
_JUMP = """
    WITH epoch AS (
        INSERT INTO epochs (last_kept_position, start_position)
        SELECT numbered_position, clock
        FROM cell, CAST(extract(epoch FROM now()) * 1e6 AS bigint) AS clock
        WHERE clock > greatest(numbered_position, $1) AND (now() <= $2) IS NOT TRUE
        RETURNING start_position
    )
    UPDATE cell SET numbered_position = start_position FROM epoch
    RETURNING setval(pg_get_serial_sequence('deliveries', 'number'), start_position)
"""


def new_database_id(old: str) -> str:
    return f"{lineage(old)}.{secrets.token_hex(8)}"


def lineage(database_id: str) -> str:
    """What a database's id shares with those of all copies that were restored from it."""
    return database_id.partition(".")[0]


async def mark_recovered(store: Store, mark: str) -> None:
    """Gives a new id to a database that was recovered by other means, such as a provider's."""
    query = """
        UPDATE cell SET database_id = $1, restoring = $2
        WHERE NOT EXISTS (SELECT FROM workers WHERE live_until > now()) RETURNING true
    """
    if not await store.pool.fetchval(query, chosen := new_database_id(store.database_id), mark):
        message = "a worker has sent a heartbeat to this database just now, so it is in use"
        raise RequestError(Code.WRONG_STATE, message)
    store.database_id = chosen


async def begin(store: Store, backup_at: datetime | None) -> None:
    """Moves the positions on, and tells every tenant so. A second call does nothing."""
    async with store.pool.acquire() as connection, connection.transaction():
        # Nothing is numbered during a restore, so the jump is the last thing that moved them.
        has_begun = "SELECT true FROM cell JOIN epochs ON start_position = numbered_position"
        if await connection.fetchval(has_begun):
            return
        if not await connection.fetchval(_JUMP, MIN_RESTORED_POSITION, backup_at):
            message = "the database's clock is behind the backup; set it, and restore again"
            raise RequestError(Code.WRONG_STATE, message)
        tenant_ids = [row[0] for row in await connection.fetch("SELECT id FROM tenants")]
        for tenant_id in (*tenant_ids, audit.OPERATOR):
            text, values = audit.record(tenant_id, events.RegionRestored(backup_at), None)
            await connection.execute(text, *values)


async def give_up_workers(store: Store) -> None:
    """Fails what the record has on workers, and cancels the captures that were yet to start.

    A layer's id derives from its operation's, so the original may have stored those layers since,
    with other content.
    """
    # Before too, or the end of a sandbox's first operation would start the capture behind it.
    await _cancel_captures(store)
    rows = await store.pool.fetch(
        """
        SELECT id, document->>'worker_id' FROM sandboxes
        WHERE reserved_on IS NOT NULL OR (state = 'failed' AND document->>'worker_id' IS NOT NULL)
        UNION ALL SELECT id, reserved_on FROM templates WHERE reserved_on IS NOT NULL
        """
    )
    for target_id, worker_id in rows:
        lose = Lose(worker_id, new_id(Kind.OPERATION, store.region), is_from_backup=True)
        await append(store, store.aggregates[kind_of(target_id)], target_id, lose)
    await _cancel_captures(store)
    await store.pool.execute("DELETE FROM unsaved_changes")
    await store.pool.execute("DELETE FROM workers")


async def _cancel_captures(store: Store) -> None:
    rows = await store.pool.fetch(
        """
        SELECT id, document->>'target_id' FROM operations
        WHERE document->>'finished_at' IS NULL AND document->>'kind' = ANY($1)
        ORDER BY (document->>'created_at')::timestamptz DESC
        """,
        [*CAPTURING, "build"],
    )
    for operation_id, target_id in rows:
        with suppress(RequestError):  # It has started.
            aggregate = store.aggregates[kind_of(target_id)]
            await append(store, aggregate, target_id, Cancel(operation_id))


async def disable_webhooks(store: Store) -> int:
    rows = await store.pool.fetch(
        "SELECT id, tenant_id, name FROM webhooks WHERE due_at IS NOT NULL"
    )
    for webhook_id, tenant_id, name in rows:
        query = "UPDATE webhooks SET due_at = NULL, turn = turn + 1 WHERE id = $1 RETURNING id"
        event = events.WebhookDisabled(name, "restored")
        await audit.commit(store, Statement(query, (webhook_id,)), tenant_id, event, None)
    return len(rows)


async def forget_protection(store: Store, backup_id: str | None) -> None:
    """The record no longer tells which dead layers the store still has, so none may be required.

    The backups stay listed, since their folders still hold tenants' data.
    """
    await store.pool.execute(
        """
        WITH unprotected AS (DELETE FROM backup_layers),
            released AS (UPDATE released_layers SET stored = false, look_at = now())
        UPDATE backups SET pauses_collection_until = NULL, public_layers = '{}',
            finished_at = CASE WHEN id = $1 THEN started_at ELSE finished_at END
        """,
        backup_id,
    )


async def adopt_layers(
    store: Store, layers: backups.Layers, folders: list[backups.LayerRef]
) -> str:
    """For a store that is taken over: protects its `layers`, which later backups may name.

    Once the returned backup is released, all `folders` that the record does not use are collected.
    """
    backup_id = await backups.begin(store, "the store as it was before the restore", False)
    await backups.protect(store, backup_id, layers)
    await backups.finish(store, backup_id)
    await store.pool.execute(
        """
        WITH public AS (
            INSERT INTO public_layers SELECT unnest($2::text[]), now() ON CONFLICT DO NOTHING
        )
        INSERT INTO released_layers
            (tenant_id, family, layer_id, public_layers, stored, released_at, look_at)
        SELECT each->>0, each->>1, each->>2, '{}', false, now(), now()
        FROM jsonb_array_elements($1) AS each
        WHERE NOT EXISTS (SELECT FROM layer_uses WHERE layer_id = each->>2)
        ON CONFLICT DO NOTHING
        """,
        folders,
        layers.public,
    )
    return backup_id


async def finish(store: Store) -> None:
    await store.pool.execute("UPDATE cell SET restoring = NULL")
