"""Tracks the children of unfinished forks, so that those of a failed fork can be deleted."""

from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement


def record_child(fork_id: str, child_id: str) -> Statement:
    """It goes alongside the child's create, so that one born after its fork's end is found too."""
    insert = "INSERT INTO fork_children VALUES ($1, $2) ON CONFLICT DO NOTHING"
    return Statement(insert, (child_id, fork_id))


async def orphans(store: Store) -> list[tuple[str, str | None]]:
    """The children of forks that ended without success, each with the actor of that end.

    Also drops the rows of forks that succeeded.
    """
    rows = await store.pool.fetch(
        """
        WITH ended AS (
            SELECT sandbox_id, document->>'state' = 'succeeded' AS is_named,
                operation_id AS fork_id, document->>'target_id' AS parent_id
            FROM fork_children JOIN operations ON id = operation_id
            WHERE document->>'finished_at' IS NOT NULL
        ), forgotten AS (
            DELETE FROM fork_children
            WHERE sandbox_id IN (SELECT sandbox_id FROM ended WHERE is_named)
        )
        SELECT sandbox_id, (
            SELECT actor FROM events WHERE stream_id = parent_id AND operation_id = fork_id
            ORDER BY version DESC LIMIT 1
        )
        FROM ended WHERE NOT is_named
        """
    )
    return [(row[0], row[1]) for row in rows]


async def remove_child(store: Store, child_id: str) -> None:
    await store.pool.execute("DELETE FROM fork_children WHERE sandbox_id = $1", child_id)
