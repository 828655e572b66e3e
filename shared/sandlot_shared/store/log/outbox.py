"""The relay's view of the log: the events that are not yet known to be on the bus."""

from sandlot_shared.bus.sizes import MAX_EVENT_BYTES
from sandlot_shared.domain.events import Recorded
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import history


async def pending(store: Store, limit: int) -> list[Recorded]:
    """Number what has been committed, and return what follows the published position.

    A large event comes as an `OpaqueEvent`, which keeps a batch small.
    """
    rows = await store.pool.fetch(
        """
        SELECT position, stream_id, subject, version, tenant_id, type, schema_version,
            operation_id, at, traceparent, is_retired, actor,
            CASE WHEN octet_length(data::text) <= $2 THEN data ELSE 'null' END AS data
        FROM pending_events($1)
        """,
        limit,
        MAX_EVENT_BYTES,
    )
    return [history.decoded(history.from_row(row)) for row in rows]


async def mark_published(store: Store, position: int) -> int:
    """Advance the published position, and return where it stood before.

    The commit does not wait for the disk: if a crash loses it, the events only go out again.
    """
    before = await store.pool.fetchval(
        """
        UPDATE cell SET published_position = greatest(before, least($1, numbered_position))
        FROM (SELECT published_position AS before FROM cell FOR UPDATE) AS locked
        RETURNING before, set_config('synchronous_commit', 'off', true)
        """,
        position,
    )
    return int(before)


async def lag_s(store: Store) -> float:
    """The age of the oldest lifecycle event that the relay has not yet passed."""
    age_s = await store.pool.fetchval(
        """
        SELECT extract(epoch FROM now() - least(
            (SELECT at FROM events WHERE position IS NULL ORDER BY insertion LIMIT 1),
            (
                SELECT at FROM events WHERE position > (SELECT published_position FROM cell)
                ORDER BY position LIMIT 1
            )
        ))
        """
    )
    return max(float(age_s or 0), 0)
