"""The progress of long transfers. It is not an event, because only the latest value matters."""

from datetime import timedelta

import msgspec

from sandlot_shared.protocol import wire
from sandlot_shared.protocol.transfers import Progress
from sandlot_shared.store.database import Store


async def record(store: Store, progress: Progress) -> None:
    await store.pool.execute(
        """
        INSERT INTO transfer_progress VALUES ($1, $2, now())
        ON CONFLICT (operation_id) DO UPDATE SET document = $2, noted_at = now()
        """,
        progress.operation_id,
        wire.TransferProgress(progress.direction, progress.done_bytes, progress.total_bytes),
    )


async def read(store: Store, operation_id: str) -> wire.TransferProgress | None:
    document = await store.pool.fetchval(
        "SELECT document FROM transfer_progress WHERE operation_id = $1", operation_id
    )
    return msgspec.json.decode(document, type=wire.TransferProgress) if document else None


async def updated_within(store: Store, operation_id: str, span: timedelta) -> bool:
    query = "SELECT noted_at > now() - $2::interval FROM transfer_progress WHERE operation_id = $1"
    return bool(await store.pool.fetchval(query, operation_id, span))


async def prune(store: Store) -> None:
    await store.pool.execute(
        "DELETE FROM transfer_progress WHERE noted_at < now() - interval '10 minutes'"
    )
