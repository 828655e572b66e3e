"""What happens inside sandboxes, as workers and apis see it. It joins the history, and expires."""

from sandlot_shared.domain.events import BaseEvent, CommandStarted
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.protocol.messages import ActivityBatch, ActivityEvent
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import idempotency
from sandlot_shared.store.state import commands

_FORGOTTEN_AT_ONCE = 10_000


async def append(store: Store, worker_id: str, batch: list[ActivityEvent]) -> None:
    """A worker can speak only of sandboxes that were last placed on it, and cannot name an actor.

    A command gets one start, and after it one exit. An exit brings the start with it if that is
    missing, and is left out if the command is not this sandbox's, as a fork's inherited ones.
    """
    if of_builds := [each for each in batch if kind_of(each.sandbox_id) == Kind.BUILD_VM]:
        await _append_to_builds(store, worker_id, of_builds)
    if starts := [each for each in batch if isinstance(each.event, CommandStarted)]:
        # An api of an earlier release records no command.
        await store.pool.execute(
            """
            INSERT INTO commands (sandbox_id, id, program, version)
            SELECT sandboxes.id, noted#>>'{event,command_id}', noted#>>'{event,program}',
                (document->'version')::integer
            FROM jsonb_array_elements($2) AS noted
            JOIN sandboxes ON sandboxes.id = noted->>'sandbox_id' AND document->>'worker_id' = $1
            ON CONFLICT DO NOTHING
            """,
            worker_id,
            starts,
        )
    await store.pool.execute(
        """
        WITH noted AS (
            SELECT place, noted->>'id' AS id, sandboxes.id AS sandbox_id, tenant_id,
                noted#>>'{event,type}' AS type, (noted->>'at')::timestamptz AS at,
                noted->'event' AS data, noted#>>'{event,command_id}' AS command_id
            FROM jsonb_array_elements($3) WITH ORDINALITY AS batch (noted, place)
            JOIN sandboxes ON sandboxes.id = noted->>'sandbox_id' AND document->>'worker_id' = $1
        ), told AS (
            SELECT noted.*, program, created_at, is_started, actor FROM noted
            JOIN commands ON (commands.sandbox_id, commands.id) = (noted.sandbox_id, command_id)
            WHERE ended_at IS NULL
            ORDER BY commands.sandbox_id, commands.id FOR UPDATE OF commands
        ), changed AS (
            UPDATE commands SET is_started = true, outcome = data->>'outcome',
                exit_code = (data->>'exit_code')::integer,
                ended_at = CASE WHEN type = 'command.exited' THEN now() END
            FROM (
                SELECT DISTINCT ON (sandbox_id, command_id) * FROM told
                ORDER BY sandbox_id, command_id, type = 'command.exited' DESC, place
            ) AS last
            WHERE (commands.sandbox_id, commands.id) = (last.sandbox_id, command_id)
        ), kept AS (
            SELECT place, id, sandbox_id, tenant_id, type, at, data, NULL AS actor
            FROM noted WHERE command_id IS NULL
            UNION ALL
            SELECT place, command_id || '-started', sandbox_id, tenant_id, 'command.started',
                CASE WHEN type = 'command.started' THEN at ELSE least(at, created_at) END,
                jsonb_build_object(
                    'type', 'command.started', 'command_id', command_id, 'program', program
                ),
                actor
            FROM told WHERE NOT is_started
            UNION ALL
            SELECT place, command_id || '-exited', sandbox_id, tenant_id, type, at, data, actor
            FROM told WHERE type = 'command.exited'
        )
        INSERT INTO activity (id, stream_id, tenant_id, type, schema_version, at, data, actor)
        SELECT sandbox_id || ':' || id, sandbox_id, tenant_id, type, $2, at, data, actor FROM kept
        ORDER BY place, type = 'command.exited'
        ON CONFLICT (id) DO NOTHING
        """,
        worker_id,
        BaseEvent.schema_version,
        batch,
    )


async def append_from_api(store: Store, batch: ActivityBatch) -> None:
    """The api has authenticated each actor itself. Repeating a batch stores nothing twice."""
    await store.pool.execute(
        """
        INSERT INTO activity (id, stream_id, tenant_id, type, schema_version, at, data, actor)
        SELECT sandboxes.id || ':' || (item->>'id'), sandboxes.id, tenant_id, item#>>'{event,type}',
            $1, (item->>'at')::timestamptz, item->'event', item->>'actor'
        FROM jsonb_array_elements($2) WITH ORDINALITY AS batch (item, place)
        JOIN sandboxes ON sandboxes.id = item->>'sandbox_id'
        ORDER BY place
        ON CONFLICT (id) DO NOTHING
        """,
        BaseEvent.schema_version,
        batch.items,
    )


async def _append_to_builds(store: Store, worker_id: str, batch: list[ActivityEvent]) -> None:
    """It goes into the template's history, under the build's operation.

    The commands that a build runs are its steps, which its log shows already.
    """
    await store.pool.execute(
        """
        INSERT INTO activity
            (id, stream_id, operation_id, tenant_id, type, schema_version, at, data, actor)
        SELECT (item->>'sandbox_id') || ':' || (item->>'id'), stream_id, operation_id, tenant_id,
            item#>>'{event,type}', $2, (item->>'at')::timestamptz, item->'event', actor
        FROM jsonb_array_elements($3) WITH ORDINALITY AS batch (item, place), LATERAL (
            SELECT stream_id, operation_id, tenant_id, actor FROM events
            WHERE type = 'build.placed' AND data->>'worker_id' = $1
                AND operation_id = $4 || substr(item->>'sandbox_id', 3)
            LIMIT 1
        ) AS build
        WHERE item#>'{event,command_id}' IS NULL ORDER BY place
        ON CONFLICT (id) DO NOTHING
        """,
        *(worker_id, BaseEvent.schema_version, batch, Kind.OPERATION),
    )


async def forget_old(store: Store, age_s: float) -> None:
    """Each tenant keeps how far this has come, so that a reader can be told of a gap.

    A CPU sample stays until it has been metered.
    """
    await commands.prune(store, max(age_s, idempotency.RETENTION.total_seconds()))
    forgotten = _FORGOTTEN_AT_ONCE
    while forgotten == _FORGOTTEN_AT_ONCE:
        forgotten = await store.pool.fetchval(
            """
            WITH gone AS (
                DELETE FROM activity WHERE id IN (
                    SELECT id FROM activity WHERE at < now() - make_interval(secs => $1)
                        AND position <= (SELECT published_position FROM cell)
                        AND (type <> 'usage.sampled' OR position <= (
                            SELECT cpu_position FROM usage_cursors
                            WHERE usage_cursors.tenant_id = activity.tenant_id
                        ))
                    LIMIT $2 FOR UPDATE SKIP LOCKED
                )
                RETURNING tenant_id, position
            ), noted AS (
                UPDATE tenants SET expired_position = greatest(expired_position, highest)
                FROM (SELECT tenant_id, max(position) AS highest FROM gone GROUP BY 1) AS ends
                WHERE id = tenant_id
            )
            SELECT count(*) FROM gone
            """,
            age_s,
            _FORGOTTEN_AT_ONCE,
        )
