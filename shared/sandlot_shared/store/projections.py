"""Writes the rows that derive from events, as they are appended or all over again."""

from collections.abc import Iterable

from sandlot_shared import wire
from sandlot_shared.events import SandboxPlaced
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.timers import due_at
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.store import layers, replay, sandboxes, snapshots, templates
from sandlot_shared.store.database import Connection, Store

TABLES = ("sandboxes", "operations", "capacity", "snapshots", "template_tags", "layer_uses")


class Overbooked(Exception):
    """The worker or the tenant's quota filled up between the choice and its transaction."""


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
            reserved_on, waiting_since, active_since, document, stage, due_at,
            at_rest, idle_timeout_s
        )
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $12, $13, $14, $15)
        ON CONFLICT (id) DO UPDATE SET (
            state, metadata, reserved_on, waiting_since, active_since, document, stage, due_at,
            at_rest, idle_timeout_s
        ) = ($4, $5, $7, $8, $9, $10, $12, $13, $14, $15)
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
        sandboxes.mark_at_rest(sandbox),
        sandbox.spec.timers.idle_timeout_s,
    )


async def move_reservation(connection: Connection, before: Sandbox | None, after: Sandbox) -> None:
    """The row locks on the two holders are what keeps two placements from sharing a slot."""
    held = before.reserved_on if before else None
    if held == after.reserved_on:
        return
    if held:
        await _reserve(connection, after, held, -1)
    if after.reserved_on:
        fits_worker, fits_quota = await _reserve(connection, after, after.reserved_on, 1)
        # A VM that comes back with its worker is there already, whatever the limits are by now.
        placed = after.active if not after.has_vm else None
        if placed and not (fits_worker and (fits_quota or placed.is_rescue)):
            raise Overbooked(after.reserved_on)


async def _reserve(
    connection: Connection, sandbox: Sandbox, worker_id: str, slots: int
) -> tuple[bool, bool]:
    """Whether the worker, and the tenant, are still within their limits."""
    of_worker, of_tenant = await connection.fetch(
        """
        INSERT INTO capacity VALUES ('worker ' || $1, $3, $4), ('tenant ' || $2, $3, $4)
        ON CONFLICT (holder) DO UPDATE SET
            slots_used = capacity.slots_used + $3,
            memory_used_mib = capacity.memory_used_mib + $4
        RETURNING (
            SELECT slots_used <= (status->'slots')::integer
                AND memory_used_mib <= (status->'memory_mib')::bigint
            FROM workers WHERE id = $1
        ), (
            SELECT slots_used > (quota->'sandboxes')::bigint
                OR memory_used_mib > (quota->'memory_mib')::bigint
            FROM tenants WHERE id = $2
        )
        """,
        *(worker_id, sandbox.tenant_id, slots, slots * sandbox.spec.size.memory_mib),
    )
    return bool(of_worker[0]), not of_tenant[1]


async def rebuild(store: Store) -> int:
    """Replace every projection, and return the number of sandboxes.

    Appends wait meanwhile; readers see the old rows until the new ones commit.
    """
    count = 0
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK TABLE events IN EXCLUSIVE MODE")
        for table in TABLES:
            await connection.execute(f"DELETE FROM {table}")
        async for history in replay.histories(connection):
            sandbox, operations = fold(None, history)
            await write(connection, None, sandbox, operations.values())
            for worker_id in {e.worker_id for e, _ in history if isinstance(e, SandboxPlaced)}:
                await _reserve(
                    connection, sandbox, worker_id, int(worker_id == sandbox.reserved_on)
                )
            count += 1
    return count
