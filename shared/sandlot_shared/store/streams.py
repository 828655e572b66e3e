"""The one way to change a sandbox: load, decide, and append with its projections."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import asyncpg
import tenacity

from sandlot_shared import telemetry, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import SCHEMA_VERSION, Event, OperationRequested, Recorded, SandboxPlaced
from sandlot_shared.lifecycle import Sandbox, commands, decide
from sandlot_shared.lifecycle.views import fold
from sandlot_shared.messages import Appended
from sandlot_shared.retries import retried
from sandlot_shared.store import projections, sandboxes, variables
from sandlot_shared.store.database import Store
from sandlot_shared.store.idempotency import KeyTaken
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.projections import Overbooked
from sandlot_shared.store.statements import Statement, as_one

Companion = Callable[[Connection], Awaitable[None]]


class VersionConflict(Exception):
    """Another writer appended to the stream first."""


_ON_CONFLICT = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type((VersionConflict, asyncpg.DeadlockDetectedError)),
    wait=tenacity.wait_random_exponential(0.001, max=0.05),
    stop=tenacity.stop_after_delay(20),
    reraise=True,
)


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
    plain: Sequence[Statement] = (),
    companions: Sequence[Companion] = (),
    is_awaited: bool = False,
) -> Change:
    """Carry out a command, deciding it anew whenever another writer came first.

    `loaded` saves the first read. `plain` and `companions` write plain state in the same
    transaction. Raises `Refusal`, `KeyTaken`, or `Overbooked` if a placement no longer fits.
    The relay hurries a request that `is_awaited`.
    """

    async def attempt() -> Change:
        nonlocal loaded
        before, loaded = loaded, None
        if before is None and not isinstance(command, commands.Create):
            before = await sandboxes.load(store, sandbox_id)
        now = datetime.now(UTC)
        events = decide(before, command, now)
        sandbox, operations = fold(before, ((event, now) for event in events))
        change = Change(before, sandbox, events, operations)
        if events:
            with telemetry.span("store.append"), _violations_explained(sandbox):
                appended = _appended(change, now, is_awaited)
                is_relayed = await _append(store, change, now, plain, companions)
            for announce in () if is_relayed else store.after_append:
                await announce(appended)
        return change

    return await retried(_ON_CONFLICT, attempt)


def _appended(change: Change, now: datetime, is_awaited: bool) -> Appended:
    sandbox, events = change.sandbox, change.events
    for version, event in enumerate(events, sandbox.version - len(events) + 1):
        if isinstance(event, OperationRequested):
            trace = telemetry.traceparent()
            request = Recorded(0, sandbox.id, version, sandbox.tenant_id, now, trace, event)
            # The numbering of an awaited request is put off, and that of an end must not be.
            ends_one = any(each.finished_at for each in change.operations.values())
            return Appended(request, is_awaited and not ends_one)
    return Appended(has_placement=any(isinstance(each, SandboxPlaced) for each in events))


async def _append(
    store: Store,
    change: Change,
    now: datetime,
    plain: Sequence[Statement],
    companions: Sequence[Companion],
) -> bool:
    """Whether the relay has the events already."""
    before, sandbox, operations = change.before, change.sandbox, change.operations.values()
    record = [_insert(sandbox, change.events, now), *plain]
    reservation = projections.reservation(before, sandbox)
    rows = [*projections.main_rows(sandbox, operations), *reservation]
    spent = list(_spent_secrets(sandbox, operations))
    if not (companions or spent or projections.changes_snapshot_rows(before, sandbox)):
        # The relay would hold the numbering's lock while a reservation waits for shared rows.
        suits_relay = not reservation and any(each.finished_at for each in operations)
        if suits_relay and store.append_by_relay and await store.append_by_relay(record + rows):
            return True
        text, values = as_one(record + rows)
        await store.pool.execute(text, *values)
        return False
    async with store.pool.acquire() as connection, connection.transaction():
        for companion in companions:
            await companion(connection)
        text, values = as_one(record)
        await connection.execute(text, *values)
        await projections.write_snapshot_rows(connection, before, sandbox)
        text, values = as_one(rows)
        await connection.execute(text, *values)
        for holder in spent:
            await variables.erase_env(connection, holder)
    return False


@contextmanager
def _violations_explained(sandbox: Sandbox) -> Iterator[None]:
    try:
        yield
    except (asyncpg.UniqueViolationError, asyncpg.CheckViolationError) as error:
        match error.constraint_name:
            case "events_stream_version":
                raise VersionConflict(sandbox.id) from None
            case "idempotency_keys_pkey":
                raise KeyTaken from None
            case "overbooked":
                raise Overbooked(str(error)) from None
            case "sandboxes_name":
                message = f"name: another sandbox is called {sandbox.spec.name}"
                raise Refusal(Code.NAME_TAKEN, message) from None
            case "snapshots_name":
                raise Refusal(Code.NAME_TAKEN, "name: another snapshot has this name") from None
        raise


def _spent_secrets(sandbox: Sandbox, operations: Iterable[wire.Operation]) -> Iterator[str]:
    """A fork holds its children's variables under its own id until it ends."""
    if sandbox.state == "deleted" and sandbox.spec.env_names:
        yield sandbox.id
    yield from (each.id for each in operations if each.kind == "fork" and each.finished_at)


def _insert(sandbox: Sandbox, events: list[Event], now: datetime) -> Statement:
    return Statement(
        """
        INSERT INTO events (
            stream_id, version, tenant_id, type, schema_version, operation_id, at, traceparent, data
        )
        SELECT $1, $2::integer + place, $3, data->>'type', $4, data->>'operation_id', $5, $6, data
        FROM jsonb_array_elements($7) WITH ORDINALITY AS batch (data, place)
        ORDER BY place
        """,
        (
            sandbox.id,
            sandbox.version - len(events),
            sandbox.tenant_id,
            SCHEMA_VERSION,
            now,
            telemetry.traceparent(),
            events,
        ),
    )
