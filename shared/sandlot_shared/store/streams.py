"""The one way to change a sandbox: load, decide, and append with its projections."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import asyncpg
import tenacity

from sandlot_shared import telemetry, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import SCHEMA_VERSION, Event
from sandlot_shared.lifecycle import Sandbox, commands, decide
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.store import projections, sandboxes, variables
from sandlot_shared.store.database import Connection, Store

Companion = Callable[[Connection], Awaitable[None]]


class VersionConflict(Exception):
    """Another writer appended to the stream first."""


@dataclass(frozen=True)
class Change:
    before: Sandbox | None
    sandbox: Sandbox
    events: list[Event]
    operations: dict[str, wire.Operation]


async def execute(
    store: Store,
    sandbox_id: str,
    command: commands.Command,
    *,
    loaded: Sandbox | None = None,
    companion: Companion | None = None,
) -> Change:
    """Carry out a command, deciding it anew whenever another writer came first.

    `loaded` saves the first read. `companion` writes plain state in the same transaction.
    Raises `Refusal`, or `projections.Overbooked` if a placement no longer fits.
    """
    async for attempt in tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type((VersionConflict, asyncpg.DeadlockDetectedError)),
        wait=tenacity.wait_random_exponential(0.001, max=0.05),
        stop=tenacity.stop_after_delay(20),
        reraise=True,
    ):
        with attempt:
            before, loaded = loaded, None
            if before is None and not isinstance(command, commands.Create):
                before = await sandboxes.load(store, sandbox_id)
            change = await _decide_and_append(store, before, command, companion)
    if change.events:
        for announce in store.after_append:
            await announce()
    return change


async def _decide_and_append(
    store: Store, before: Sandbox | None, command: commands.Command, companion: Companion | None
) -> Change:
    now = datetime.now(UTC)
    events = decide(before, command, now)
    sandbox, operations = fold(before, ((event, now) for event in events))
    if events:
        try:
            async with store.pool.acquire() as connection, connection.transaction():
                if companion:
                    await companion(connection)
                await _insert(connection, sandbox, events, now)
                await projections.write(connection, before, sandbox, operations.values())
                await projections.move_reservation(connection, before, sandbox)
                for holder in _spent_secrets(sandbox, operations.values()):
                    await variables.erase_env(connection, holder)
        except asyncpg.UniqueViolationError as error:
            if error.constraint_name == "events_stream_version":
                raise VersionConflict(sandbox.id) from None
            if error.constraint_name == "sandboxes_name":
                message = f"name: another sandbox is called {sandbox.spec.name}"
                raise Refusal(Code.NAME_TAKEN, message) from None
            if error.constraint_name == "snapshots_name":
                raise Refusal(Code.NAME_TAKEN, "name: another snapshot has this name") from None
            raise
    return Change(before, sandbox, events, operations)


def _spent_secrets(sandbox: Sandbox, operations: Iterable[wire.Operation]) -> Iterator[str]:
    """A fork holds its children's variables under its own id until it ends."""
    if sandbox.state == "deleted" and sandbox.spec.env_names:
        yield sandbox.id
    yield from (each.id for each in operations if each.kind == "fork" and each.finished_at)


async def _insert(
    connection: Connection, sandbox: Sandbox, events: list[Event], now: datetime
) -> None:
    await connection.execute(
        """
        INSERT INTO events (
            stream_id, version, tenant_id, type, schema_version, operation_id, at, traceparent, data
        )
        SELECT $1, $2::integer + place, $3, data->>'type', $4, data->>'operation_id', $5, $6, data
        FROM jsonb_array_elements($7) WITH ORDINALITY AS batch (data, place)
        ORDER BY place
        """,
        sandbox.id,
        sandbox.version - len(events),
        sandbox.tenant_id,
        SCHEMA_VERSION,
        now,
        telemetry.traceparent(),
        events,
    )
