"""Workers as their heartbeats describe them, with the capacity that is reserved on each."""

from datetime import timedelta

import msgspec

from sandlot_shared.messages import WorkerStatus
from sandlot_shared.placement import Worker
from sandlot_shared.store.database import Store

# Several heartbeats may be late before a worker gets no more sandboxes.
LIVE_FOR = timedelta(seconds=15)

_status_decoder = msgspec.json.Decoder(WorkerStatus)


async def note_heartbeat(store: Store, worker_id: str, status: WorkerStatus, live: bool) -> None:
    await store.pool.execute(
        """
        INSERT INTO workers VALUES ($1, $2, now() + $3::interval)
        ON CONFLICT (id) DO UPDATE SET status = $2, live_until = excluded.live_until
        """,
        worker_id,
        status,
        LIVE_FOR if live else timedelta(),
    )


async def list_workers(store: Store) -> list[Worker]:
    rows = await store.pool.fetch(
        """
        SELECT id, status, live_until > now(), coalesce(slots_used, 0), coalesce(memory_used_mib, 0)
        FROM workers LEFT JOIN capacity ON worker_id = id ORDER BY id
        """
    )
    return [Worker(row[0], _status_decoder.decode(row[1]), row[2], row[3], row[4]) for row in rows]


async def address_of(store: Store, worker_id: str) -> str:
    query = "SELECT status->>'address' FROM workers WHERE id = $1"
    return str(await store.pool.fetchval(query, worker_id))
