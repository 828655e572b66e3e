"""Workers as their heartbeats describe them, with the capacity that is reserved on each."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.placement import Worker
from sandlot_shared.protocol.messages import WorkerStatus
from sandlot_shared.store.config import revocations
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement

# Long enough that a worker can miss several heartbeats before it gets no more sandboxes.
LIVE_FOR = timedelta(seconds=15)

_DRAINING = "(draining OR status->>'draining' IS NOT DISTINCT FROM 'true')"
_IS_REVOKED = "EXISTS (SELECT FROM revocations WHERE kind = 'worker' AND name = workers.id)"
ALL = f"""
    SELECT id, status, live_until > now() AND NOT lost AND NOT {_IS_REVOKED},
        coalesce(slots_used, 0), coalesce(memory_used_mib, 0), {_DRAINING},
        coalesce(disk_used_mib, 0)
    FROM workers LEFT JOIN capacity ON holder = 'worker ' || id ORDER BY id
"""

# Cached, because a worker's status seldom changes and each placement reads them all.
_decode_status = lru_cache(4096)(msgspec.json.Decoder(WorkerStatus).decode)
_IS_EMPTY = "NOT EXISTS (SELECT FROM capacity WHERE holder = 'worker ' || $1 AND slots_used > 0)"


class WorkerReturned(Exception):
    """The worker sent a heartbeat while its sandboxes were being marked as lost."""


async def record_heartbeat(
    store: Store,
    worker_id: str,
    status: WorkerStatus,
    live: bool,
    grace: timedelta = LIVE_FOR,
    layers: Sequence[str] = (),
) -> bool:
    """Saves the worker's status and extends its lease.

    Returns whether it had been marked as lost.
    """
    values = worker_id, status, LIVE_FOR if live else timedelta(), grace, layers
    renew = """
        UPDATE workers SET status = $2, live_until = now() + $3::interval, layers = $5,
            grace_until = greatest(grace_until, now() + $4::interval)
        WHERE id = $1 RETURNING lost
    """
    join = """
        INSERT INTO workers (id, status, live_until, grace_until, layers)
        VALUES ($1, $2, now() + $3::interval, now() + $4::interval, $5)
        ON CONFLICT (id) DO NOTHING RETURNING id
    """
    # If another scheduler inserts the worker first, the next turn renews its lease.
    while (was_lost := await store.pool.fetchval(renew, *values)) is None:
        joined = events.WorkerJoined(worker_id, status.address)
        if await audit.commit(store, Statement(join, values), audit.OPERATOR, joined, None):
            break
    return bool(was_lost)


async def list_workers(store: Store) -> list[Worker]:
    return [from_row(row) for row in await store.pool.fetch(ALL)]


def from_row(row: Any) -> Worker:
    return Worker(row[0], _decode_status(bytes(row[1])), *row[2:])


async def unable_to_encrypt(store: Store) -> list[str]:
    """The workers of an earlier release, except those that are lost."""
    query = """
        SELECT id FROM workers
        WHERE NOT lost AND status->>'encrypts_layers' IS DISTINCT FROM 'true' ORDER BY id
    """
    return [row[0] for row in await store.pool.fetch(query)]


async def address_of(store: Store, worker_id: str) -> str | None:
    """None for a worker that is forgotten or revoked, to which no call may go."""
    query = f"SELECT status->>'address' FROM workers WHERE id = $1 AND NOT {_IS_REVOKED}"
    address: str | None = await store.pool.fetchval(query, worker_id)
    return address


async def with_layer(store: Store, layer_id: str) -> set[str]:
    """The workers that have this layer in their cache."""
    rows = await store.pool.fetch("SELECT id FROM workers WHERE $1 = ANY(layers)", layer_id)
    return {row[0] for row in rows}


async def shorten_grace(store: Store, grace: timedelta) -> None:
    """After the clock has jumped back, so that a silent worker is not waited for that long."""
    query = "UPDATE workers SET grace_until = now() + $1 WHERE grace_until > now() + $1::interval"
    await store.pool.execute(query, grace)


async def mark_lost(store: Store, by: datetime) -> list[str]:
    """Marks as lost the workers whose grace period was over `by` a time of the database's clock.

    Returns those that still have capacity reserved.
    """
    rows = await store.pool.fetch(
        """
        SELECT id, lost, slots_used FROM workers LEFT JOIN capacity ON holder = 'worker ' || id
        WHERE grace_until < $1 AND (NOT lost OR slots_used > 0)
        """,
        by,
    )
    mark = """
        UPDATE workers SET lost = true WHERE id = $1 AND grace_until < least($2, now()) AND NOT lost
        RETURNING id
    """
    for worker_id in (row["id"] for row in rows if not row["lost"]):
        lost = events.WorkerLost(worker_id)
        await audit.commit(store, Statement(mark, (worker_id, by)), audit.OPERATOR, lost, None)
    return [row["id"] for row in rows if row["slots_used"]]


def is_lost(worker_id: str, by: datetime) -> Statement:
    """A guard that raises `WorkerReturned` otherwise.

    A heartbeat waits for its row lock, so it renews no lease on a VM that is being given up.
    """
    lost = "SELECT grace_until < least($2, now()) FROM workers WHERE id = $1 FOR SHARE"
    # A worker that was removed is revoked too, and cannot return.
    return Statement(f"require(coalesce(({lost}), true), 'worker_is_lost')", (worker_id, by))


async def is_empty(store: Store, worker_id: str) -> bool:
    """Whether the record has no VM on it, of a sandbox or of a build."""
    return bool(await store.pool.fetchval(f"SELECT {_IS_EMPTY}", worker_id))


async def mark_returned(store: Store, worker_id: str) -> None:
    mark = """
        UPDATE workers SET lost = false WHERE id = $1 AND grace_until > now() AND lost RETURNING id
    """
    returned = events.WorkerReturned(worker_id)
    await audit.commit(store, Statement(mark, (worker_id,)), audit.OPERATOR, returned, None)


async def list_draining(store: Store) -> list[str]:
    query = f"SELECT id FROM workers WHERE {_DRAINING} AND live_until > now()"
    return [row[0] for row in await store.pool.fetch(query)]


async def require_known(store: Store, worker_id: str) -> None:
    if not await store.pool.fetchval("SELECT true FROM workers WHERE id = $1", worker_id):
        raise RequestError(Code.NOT_FOUND, f"there is no worker {worker_id}")


async def set_draining(
    store: Store, worker_id: str, draining: bool, actor: str | None = None
) -> None:
    await require_known(store, worker_id)
    update = "UPDATE workers SET draining = $2 WHERE id = $1 AND draining <> $2 RETURNING id"
    event = events.WorkerDrainStarted(worker_id) if draining else events.WorkerDrainEnded(worker_id)
    change = Statement(update, (worker_id, draining))
    await audit.commit(store, change, audit.OPERATOR, event, actor)


async def remove(store: Store, worker_id: str, actor: str | None = None) -> None:
    """Also revokes the worker, so that it cannot come back with its old invitation."""
    delete = f"DELETE FROM workers WHERE id = $1 AND live_until <= now() AND {_IS_EMPTY}"
    change = Statement(f"{delete} RETURNING id", (worker_id,))
    text, values = audit.recorded(change, audit.OPERATOR, events.WorkerRemoved(worker_id), actor)
    async with store.pool.acquire() as connection, connection.transaction():
        if not await connection.fetchrow(text, *values):
            why = f"there is no worker {worker_id} that is silent and empty"
            raise RequestError(Code.WRONG_STATE, why)
        text, values = revocations.worker_revoked(worker_id, actor)
        await connection.execute(text, *values)
        await connection.execute("DELETE FROM unsaved_changes WHERE worker_id = $1", worker_id)
