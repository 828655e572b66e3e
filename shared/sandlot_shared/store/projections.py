"""Writes the rows that derive from events, as they are appended or all over again."""

from collections.abc import Iterable
from itertools import compress

from sandlot_shared import wire
from sandlot_shared.events import SandboxPlaced
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.timers import due_at
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.store import layers, replay, sandboxes, snapshots, templates
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.statements import Statement, as_one

TABLES = ("sandboxes", "operations", "capacity", "snapshots", "template_tags", "layer_uses")


class Overbooked(Exception):
    """The worker or the tenant's quota filled up between the choice and its transaction."""


def main_rows(sandbox: Sandbox, operations: Iterable[wire.Operation]) -> list[Statement]:
    """Those that every event changes."""
    of_operations = """
        INSERT INTO operations (id, tenant_id, document)
        SELECT document->>'id', $1, document FROM jsonb_array_elements($2) AS document
        ON CONFLICT (id) DO UPDATE SET document = excluded.document
    """
    of_sandbox = """
        INSERT INTO sandboxes (
            id, tenant_id, name, created_at, state, metadata, reserved_on, waiting_since,
            active_since, document, stage, due_at, at_rest, idle_timeout_s
        )
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
        ON CONFLICT (id) DO UPDATE SET (
            state, metadata, reserved_on, waiting_since,
            active_since, document, stage, due_at, at_rest, idle_timeout_s
        ) = ($5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
    """
    columns = (
        sandbox.id,
        sandbox.tenant_id,
        sandbox.spec.name,
        sandbox.created_at,
        sandbox.state,
        sandbox.spec.metadata,
        sandbox.reserved_on,
        sandbox.waiting.requested_at if sandbox.waiting else None,
        sandbox.active.started_at if sandbox.active else None,
        sandbox,
        sandbox.active.stage if sandbox.active else None,
        due_at(sandbox),
        sandboxes.mark_at_rest(sandbox),
        sandbox.spec.timers.idle_timeout_s,
    )
    return [
        Statement(of_operations, (sandbox.tenant_id, list(operations))),
        Statement(of_sandbox, columns),
    ]


def changes_snapshot_rows(before: Sandbox | None, after: Sandbox) -> bool:
    """Templates' versions are snapshots too."""
    uses = before.layer_uses if before else {}
    return uses != after.layer_uses or snapshots.rows(before) != snapshots.rows(after)


async def write_snapshot_rows(
    connection: Connection, before: Sandbox | None, after: Sandbox
) -> None:
    await snapshots.write(connection, before, after)
    await templates.write(connection, before, after)
    await layers.write_uses(connection, before, after)


def reservation(before: Sandbox | None, after: Sandbox) -> list[Statement]:
    """The row locks on the two holders are what keeps two placements from sharing a slot."""
    held, wanted = before.reserved_on if before else None, after.reserved_on
    if held == wanted:
        return []
    slots = {worker_id: change for worker_id, change in ((held, -1), (wanted, 1)) if worker_id}
    # A VM that comes back with its worker is there already, whatever the limits are by now.
    placed = after.active if wanted and not after.has_vm else None
    return [_reserve(after, slots, bool(placed), bool(placed and not placed.is_rescue))]


def _reserve(
    sandbox: Sandbox, slots: dict[str, int], within_worker: bool, within_quota: bool
) -> Statement:
    """`slots` is the change on each worker."""
    changes = [
        (f"worker {worker_id}", change, within_worker and change > 0)
        for worker_id, change in sorted(slots.items())
    ]
    changes.append((f"tenant {sandbox.tenant_id}", sum(slots.values()), within_quota))
    holders, counts, checks = zip(*changes, strict=True)
    checked = list(compress(holders, checks))
    return Statement(
        """
        INSERT INTO capacity
        SELECT holder, slots, slots * $3::bigint
        FROM unnest($1::text[], $2::integer[]) AS changes (holder, slots)
        ON CONFLICT (holder) DO UPDATE SET
            slots_used = capacity.slots_used + excluded.slots_used,
            memory_used_mib = capacity.memory_used_mib + excluded.memory_used_mib
        RETURNING CASE WHEN holder = ANY($4) THEN check_capacity(capacity) END
        """,
        (holders, counts, sandbox.spec.size.memory_mib, checked),
    )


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
            await write_snapshot_rows(connection, None, sandbox)
            statements = main_rows(sandbox, operations.values())
            if worker_ids := {e.worker_id for e, _ in history if isinstance(e, SandboxPlaced)}:
                slots = {each: int(each == sandbox.reserved_on) for each in worker_ids}
                statements.append(_reserve(sandbox, slots, False, False))
            text, values = as_one(statements)
            await connection.execute(text, *values)
            count += 1
    return count
