"""Workers as their heartbeats describe them, with the capacity that is reserved on each."""

from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any

import msgspec

from sandlot_shared.errors import Code, Refusal
from sandlot_shared.messages import WorkerStatus
from sandlot_shared.placement import Worker
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection

# Several heartbeats may be late before a worker gets no more sandboxes.
LIVE_FOR = timedelta(seconds=15)

_DRAINING = "(draining OR status->>'draining' IS NOT DISTINCT FROM 'true')"
ALL = f"""
    SELECT id, status, live_until > now() AND NOT lost,
        coalesce(slots_used, 0), coalesce(memory_used_mib, 0), {_DRAINING}
    FROM workers LEFT JOIN capacity ON holder = 'worker ' || id ORDER BY id
"""

# A status seldom changes, and each placement reads them all.
_decode_status = lru_cache(4096)(msgspec.json.Decoder(WorkerStatus).decode)


class HeardAgain(Exception):
    """The worker is not lost after all."""


async def note_heartbeat(
    store: Store,
    worker_id: str,
    status: WorkerStatus,
    live: bool,
    grace: timedelta = LIVE_FOR,
    layers: Sequence[str] = (),
) -> bool:
    """Returns whether it was taken for lost."""
    was_lost = await store.pool.fetchval(
        """
        INSERT INTO workers (id, status, live_until, grace_until, layers)
        VALUES ($1, $2, now() + $3::interval, now() + $4::interval, $5)
        ON CONFLICT (id) DO UPDATE SET
            status = $2, live_until = excluded.live_until, layers = $5,
            grace_until = greatest(workers.grace_until, excluded.grace_until)
        RETURNING lost
        """,
        *(worker_id, status, LIVE_FOR if live else timedelta(), grace, layers),
    )
    return bool(was_lost)


async def list_workers(store: Store) -> list[Worker]:
    return [from_row(row) for row in await store.pool.fetch(ALL)]


def from_row(row: Any) -> Worker:
    return Worker(row[0], _decode_status(bytes(row[1])), *row[2:])


async def address_of(store: Store, worker_id: str) -> str:
    query = "SELECT status->>'address' FROM workers WHERE id = $1"
    return str(await store.pool.fetchval(query, worker_id))


async def holders_of(store: Store, layer_id: str) -> set[str]:
    rows = await store.pool.fetch("SELECT id FROM workers WHERE $1 = ANY(layers)", layer_id)
    return {row[0] for row in rows}


async def mark_lost(store: Store) -> list[str]:
    """Those whose grace period is over. Returns the ones on which anything is still reserved."""
    rows = await store.pool.fetch(
        """
        WITH marked AS (UPDATE workers SET lost = true WHERE grace_until < now() AND NOT lost)
        SELECT id FROM workers JOIN capacity ON holder = 'worker ' || id
        WHERE grace_until < now() AND slots_used > 0
        """
    )
    return [row[0] for row in rows]


async def hold_lost(connection: Connection, worker_id: str) -> None:
    """A heartbeat waits for this transaction, so it renews no lease on what is lost in it."""
    query = "SELECT 1 FROM workers WHERE id = $1 AND grace_until < now() FOR SHARE"
    if not await connection.fetchval(query, worker_id):
        raise HeardAgain(worker_id)


async def welcome_back(store: Store, worker_id: str) -> None:
    query = "UPDATE workers SET lost = false WHERE id = $1 AND grace_until > now()"
    await store.pool.execute(query, worker_id)


async def being_drained(store: Store) -> list[str]:
    query = f"SELECT id FROM workers WHERE {_DRAINING} AND live_until > now()"
    return [row[0] for row in await store.pool.fetch(query)]


async def set_draining(store: Store, worker_id: str, draining: bool) -> None:
    query = "UPDATE workers SET draining = $2 WHERE id = $1 RETURNING 1"
    if not await store.pool.fetchval(query, worker_id, draining):
        raise Refusal(Code.NOT_FOUND, f"there is no worker {worker_id}")


async def forget(store: Store, worker_id: str) -> None:
    forgotten = await store.pool.fetchval(
        """
        DELETE FROM workers WHERE id = $1 AND live_until <= now()
            AND NOT EXISTS (SELECT FROM sandboxes WHERE reserved_on = $1)
        RETURNING 1
        """,
        worker_id,
    )
    if not forgotten:
        raise Refusal(Code.WRONG_STATE, f"there is no worker {worker_id} that is silent and empty")
