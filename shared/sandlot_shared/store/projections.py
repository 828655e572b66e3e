"""Writes the rows that derive from events, as they are appended or all over again."""

from collections.abc import AsyncIterator, Iterable
from datetime import datetime

from sandlot_shared import wire
from sandlot_shared.events import Event
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.timers import due_at
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.store import layers, snapshots, templates
from sandlot_shared.store.database import Connection, Store
from sandlot_shared.store.history import decode_event

TABLES = ("sandboxes", "operations", "capacity", "snapshots", "template_tags", "layer_uses")


class Overbooked(Exception):
    """The worker filled up between the choice and its transaction."""


async def write(
    connection: Connection,
    before: Sandbox | None,
    sandbox: Sandbox,
    operations: Iterable[wire.Operation],
) -> None:
    await snapshots.write(connection, before, sandbox)
    await templates.write(connection, before, sandbox)
    await layers.write_uses(connection, before, sandbox)
    await connection.execute(
        """
        WITH touched AS (
            INSERT INTO operations (id, tenant_id, document)
            SELECT document->>'id', $2, document FROM jsonb_array_elements($11) AS document
            ON CONFLICT (id) DO UPDATE SET document = excluded.document
        )
        INSERT INTO sandboxes (
            id, tenant_id, name, state, metadata, created_at,
            reserved_on, waiting_since, active_since, document, stage, due_at
        )
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $12, $13)
        ON CONFLICT (id) DO UPDATE SET
            (state, metadata, reserved_on, waiting_since, active_since, document, stage, due_at)
            = ($4, $5, $7, $8, $9, $10, $12, $13)
        """,
        sandbox.id,
        sandbox.tenant_id,
        sandbox.spec.name,
        sandbox.state,
        sandbox.spec.metadata,
        sandbox.created_at,
        sandbox.reserved_on,
        sandbox.waiting.requested_at if sandbox.waiting else None,
        sandbox.active.started_at if sandbox.active else None,
        sandbox,
        list(operations),
        sandbox.active.stage if sandbox.active else None,
        due_at(sandbox),
    )


async def move_reservation(connection: Connection, before: Sandbox | None, after: Sandbox) -> None:
    """The row lock on the worker's capacity is what keeps two placements from sharing a slot."""
    held = before.reserved_on if before else None
    if held == after.reserved_on:
        return
    memory_mib = after.spec.size.memory_mib
    if held:
        await _reserve(connection, held, -1, -memory_mib)
    if after.reserved_on and not await _reserve(connection, after.reserved_on, 1, memory_mib):
        raise Overbooked(after.reserved_on)


async def _reserve(connection: Connection, worker_id: str, slots: int, memory_mib: int) -> bool:
    """Whether the worker is still within its limits."""
    fits = await connection.fetchval(
        """
        INSERT INTO capacity VALUES ($1, $2, $3)
        ON CONFLICT (worker_id) DO UPDATE SET
            slots_used = capacity.slots_used + $2,
            memory_used_mib = capacity.memory_used_mib + $3
        RETURNING (
            SELECT slots_used <= (status->'slots')::integer
                AND memory_used_mib <= (status->'memory_mib')::bigint
            FROM workers WHERE id = $1
        )
        """,
        worker_id,
        slots,
        memory_mib,
    )
    return bool(fits)


async def rebuild(store: Store) -> int:
    """Replace every projection, and return the number of sandboxes.

    Appends wait meanwhile; readers see the old rows until the new ones commit.
    """
    count = 0
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK TABLE events IN EXCLUSIVE MODE")
        for table in TABLES:
            await connection.execute(f"DELETE FROM {table}")
        async for history in _streams(connection):
            sandbox, operations = fold(None, history)
            await write(connection, None, sandbox, operations.values())
            if sandbox.worker_id:
                slots = 1 if sandbox.reserved_on else 0
                memory_mib = slots * sandbox.spec.size.memory_mib
                await _reserve(connection, sandbox.worker_id, slots, memory_mib)
            count += 1
    return count


async def _streams(connection: Connection) -> AsyncIterator[list[tuple[Event, datetime]]]:
    history: list[tuple[Event, datetime]] = []
    query = "SELECT version, schema_version, data, at FROM events ORDER BY stream_id, version"
    async for row in connection.cursor(query, prefetch=1000):
        if row["version"] == 1 and history:
            yield history
            history = []
        history.append((decode_event(row), row["at"]))
    if history:
        yield history
