"""Tracks the children of unfinished forks and batches, to delete them if those do not succeed."""

from collections.abc import Sequence

from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement, for_rows


def record_child(fork_id: str, child_id: str) -> Statement:
    """It goes alongside the child's create, so that one born after its fork's end is found too."""
    insert = """
        INSERT INTO fork_children SELECT item->>0, item->>1 FROM jsonb_array_elements($1) AS item
        ON CONFLICT DO NOTHING
    """
    return for_rows(insert, [(child_id, fork_id)])


async def orphans(store: Store) -> list[tuple[str, str | None]]:
    """The children of forks that ended without success, each with the actor of that end.

    Also drops the rows of forks that succeeded.
    """
    rows = await store.pool.fetch(
        """
        WITH ended AS (
            SELECT fork_id, found.*
            FROM (SELECT DISTINCT operation_id FROM fork_children) AS forks (fork_id), LATERAL (
                SELECT document->>'state' = 'succeeded', document->>'target_id' FROM operations
                WHERE id = fork_id AND document->>'finished_at' IS NOT NULL LIMIT 1
            ) AS found (is_named, parent_id)
        ), forgotten AS (
            DELETE FROM fork_children
            WHERE operation_id IN (SELECT fork_id FROM ended WHERE is_named)
        )
        SELECT sandbox_id, (
            SELECT actor FROM events WHERE stream_id = parent_id AND operation_id = fork_id
            ORDER BY version DESC LIMIT 1
        )
        FROM ended JOIN fork_children ON operation_id = fork_id WHERE NOT is_named
        """
    )
    return [(row[0], row[1]) for row in rows]


async def remove_children(store: Store, child_ids: Sequence[str]) -> None:
    await store.pool.execute("DELETE FROM fork_children WHERE sandbox_id = ANY($1)", child_ids)
