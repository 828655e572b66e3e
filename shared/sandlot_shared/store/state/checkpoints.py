"""Tracks which sandboxes have unsaved changes, and when each is due for a default checkpoint."""

from collections.abc import Sequence

from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.timers import default_checkpoint_interval
from sandlot_shared.protocol.messages import Report
from sandlot_shared.store.database import Store

# How many checkpoints one worker may run at once, so that room is left for callers' suspends.
MAX_PER_WORKER = 4

_UNSAVED = """
    unsaved_changes AS unsaved
    JOIN sandboxes ON (id, sandboxes.saved_as) = (sandbox_id, unsaved.saved_as)
"""


def saved_as(sandbox: Sandbox) -> str | None:
    """A token for the sandbox's last saved state, or None if it gets no default checkpoints.

    It changes with each new VM and each stored capture, since both leave nothing unsaved.
    """
    if default_checkpoint_interval(sandbox) is None:
        return None
    return f"{sandbox.instance} {sandbox.layer.id if sandbox.layer else ''}"


async def record_changes(store: Store, worker_id: str, holdings: Sequence[Report]) -> None:
    """Schedules a checkpoint for each sandbox that the worker reports as changed.

    A checkpoint falls due at a random point in the last fifth of its interval, which spreads out
    the sandboxes of a bulk create. A report that is older than the sandbox's last order is ignored,
    because the changes that it describes may be stored by now.
    """
    changed = [each for each in holdings if each.is_changed]
    await store.pool.execute(
        """
        WITH outdated AS (
            DELETE FROM unsaved_changes AS unsaved WHERE worker_id = $1 AND saved_as
                IS DISTINCT FROM (SELECT saved_as FROM sandboxes WHERE id = unsaved.sandbox_id)
        )
        INSERT INTO unsaved_changes
        SELECT $1, id, saved_as, now(), now() + checkpoint_every * (1 - random() / 5)
        FROM unnest($2::text[], $3::integer[]) AS changed (id, version) JOIN sandboxes USING (id)
        WHERE saved_as IS NOT NULL AND reserved_on = $1
            AND id NOT IN (SELECT sandbox_id FROM unsaved_changes WHERE worker_id = $1)
            AND version >= (document->'goal_version')::integer
        ON CONFLICT DO NOTHING
        """,
        worker_id,
        [each.sandbox_id for each in changed],
        [each.version for each in changed],
    )


async def claim_due(store: Store, worker_id: str) -> list[str]:
    """Claims the worker's most overdue checkpoints, and returns their sandboxes' ids.

    A sandbox that stays unsaved is due again after a third of its interval.
    """
    rows = await store.pool.fetch(
        f"""
        WITH chosen AS (
            SELECT id, checkpoint_every FROM {_UNSAVED}
            WHERE worker_id = $1 AND unsaved.due_at <= now() AND at_rest IS NOT NULL
            ORDER BY unsaved.due_at
            LIMIT greatest(0, $2 - (
                SELECT count(*) FROM sandboxes
                WHERE reserved_on = $1 AND stage IN ('worker', 'store')
                    AND document->'operations'->0->'options'->>'reason' = 'checkpoint'
            ))
        )
        UPDATE unsaved_changes SET due_at = now() + checkpoint_every / 3 FROM chosen
        WHERE (worker_id, sandbox_id) = ($1, id) AND due_at <= now()
        RETURNING id
        """,
        worker_id,
        MAX_PER_WORKER,
    )
    return [row[0] for row in rows]


async def oldest_unsaved_s(store: Store) -> float:
    """The age of the oldest change that a default checkpoint has yet to store, or 0."""
    query = f"SELECT coalesce(extract(epoch FROM now() - min(since)), 0) FROM {_UNSAVED}"
    return float(await store.pool.fetchval(query))
