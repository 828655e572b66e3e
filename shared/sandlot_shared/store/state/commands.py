"""The database's claims on commands, which make each command run at most once.

A guest starts each command id once, but it can forget an id: when it dies, is rolled back, or has
run many other commands since. So the api records a command before sending it, and resends it only
to a guest that would still remember it. The same rows ensure that the history has one start and one
exit event for each command.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import CommandExited
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import calls
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement, as_one

# A worker reports an exit slightly late, so the VM's end can be recorded first. Wait this long
# before calling a command lost.
LOSS_GRACE_S = 5
# A worker that was only disconnected may come back with its commands still running.
WORKER_RETURN_S = 300
_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class Recorded:
    end: calls.Exit | None


async def claim(
    store: Store,
    sandbox: Sandbox,
    start: calls.StartCommand,
    actor: str | None = None,
    alongside: Sequence[Statement] = (),
) -> bool:
    """Records the command, and returns whether it may be sent to the sandbox's current VM."""
    values = sandbox.id, start.id, calls.program_of(start), start.fingerprint, sandbox.version
    insert = Statement(
        """
        INSERT INTO commands (sandbox_id, id, program, fingerprint, version, actor)
        VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (sandbox_id, id) DO UPDATE SET sends = commands.sends + 1
        WHERE commands.fingerprint = $4 AND NOT commands.is_started AND NOT EXISTS (
            SELECT FROM memory_losses
            WHERE stream_id = $1 AND version > least(commands.version, $5)
        )
        RETURNING true
        """,
        (*values, actor),
    )
    statement = as_one([insert, *alongside])
    return bool(await store.pool.fetchval(statement.text, *statement.values))


async def release(store: Store, sandbox_id: str, command_id: str) -> None:
    """Undoes a claim, for a request that is known not to have started the command."""
    key = sandbox_id, command_id
    async with store.pool.acquire() as connection, connection.transaction():
        where = "WHERE sandbox_id = $1 AND id = $2 AND NOT is_started"
        await connection.execute(f"UPDATE commands SET sends = sends - 1 {where}", *key)
        await connection.execute(
            f"""
            WITH unsent AS (DELETE FROM commands {where} AND sends = 0 RETURNING sandbox_id, id)
            DELETE FROM command_records WHERE (sandbox_id, id) IN (TABLE unsent) AND output IS NULL
            """,
            *key,
        )


async def find(
    store: Store, sandbox_id: str, command_id: str, fingerprint: str | None = None
) -> Recorded | None:
    row = await store.pool.fetchrow(
        "SELECT fingerprint, outcome, exit_code FROM commands WHERE sandbox_id = $1 AND id = $2",
        sandbox_id,
        command_id,
    )
    if row is None:
        return None
    if fingerprint is not None and row["fingerprint"] not in (None, fingerprint):
        message = f"command {command_id} was started with another request"
        raise RequestError(Code.IDEMPOTENCY_MISMATCH, message)
    return Recorded(calls.Exit(row["outcome"], row["exit_code"]) if row["outcome"] else None)


async def end_lost(
    store: Store, grace_s: float = LOSS_GRACE_S, return_s: float = WORKER_RETURN_S
) -> None:
    """Records `sandbox_lost` for each command that was running in a VM that is gone.

    A rollback spares the commands that were running when its snapshot was taken, because they
    resume. The query finds that moment from the snapshot's layer, whose id is that of the operation
    that made it, with another prefix.
    """
    await store.pool.execute(
        """
        WITH lost AS (
            SELECT commands.*, loss.at FROM commands, LATERAL (
                SELECT at FROM memory_losses AS loss
                WHERE stream_id = commands.sandbox_id AND version > commands.version
                    AND at <= now() - make_interval(secs => $1)
                    AND (data#>>'{failure,cause}' IS DISTINCT FROM 'worker_lost' OR (
                        at <= now() - make_interval(secs => $4) AND NOT EXISTS (
                            SELECT FROM events WHERE stream_id = loss.stream_id
                                AND version > loss.version AND type = 'sandbox.recovered'
                        )
                    ))
                    AND NOT (type = 'sandbox.rolled_back' AND data->>'source' <> 'boot' AND EXISTS (
                        SELECT FROM events AS rollback, events AS capture
                        WHERE rollback.stream_id = loss.stream_id
                            AND rollback.type = 'operation.requested'
                            AND rollback.operation_id = loss.operation_id
                            AND capture.stream_id = loss.stream_id
                            AND capture.type = 'operation.started'
                            AND capture.version > commands.version
                            AND substr(capture.operation_id, 3)
                                = substr(rollback.data#>>'{options,origin,id}', 3)
                    ))
                ORDER BY version LIMIT 1
            ) AS loss
            WHERE ended_at IS NULL LIMIT $2 FOR UPDATE OF commands SKIP LOCKED
        ), ended AS (
            UPDATE commands SET is_started = true, outcome = 'sandbox_lost', ended_at = now()
            FROM lost WHERE (commands.sandbox_id, commands.id) = (lost.sandbox_id, lost.id)
        )
        INSERT INTO activity (id, stream_id, tenant_id, type, schema_version, at, data, actor)
        SELECT sandbox_id || ':' || lost.id || '-' || verb, sandbox_id, tenant_id,
            'command.' || verb, $3, event.at,
            jsonb_build_object('type', 'command.' || verb, 'command_id', lost.id) || fields,
            actor
        FROM lost JOIN sandboxes ON sandboxes.id = sandbox_id, LATERAL (VALUES
            (1, 'started', lost.created_at, jsonb_build_object('program', program)),
            (2, 'exited', greatest(lost.at, lost.created_at),
                '{"outcome": "sandbox_lost", "exit_code": null}')
        ) AS event (step, verb, at, fields)
        WHERE verb = 'exited' OR NOT is_started
        ORDER BY lost.created_at, step
        ON CONFLICT (id) DO NOTHING
        """,
        grace_s,
        _BATCH_ROWS,
        CommandExited.schema_version,
        return_s,
    )


async def prune(store: Store, age_s: float) -> None:
    status = f"DELETE {_BATCH_ROWS}"
    while status == f"DELETE {_BATCH_ROWS}":
        status = await store.pool.execute(
            """
            DELETE FROM commands WHERE (sandbox_id, id) IN (
                SELECT sandbox_id, id FROM commands
                WHERE ended_at < now() - make_interval(secs => $1) LIMIT $2
            )
            """,
            age_s,
            _BATCH_ROWS,
        )
