"""Puts changes of configuration into the history, in the transaction that makes them.

Each change is a stream of one event, with an id of the kind `CHANGE`. So concurrent changes cannot
conflict over a version, and need no lock. The relay numbers and publishes them.
"""

import secrets

import asyncpg

from sandlot_shared.domain.events import ConfigEvent, LinkCreated, LinkRevoked
from sandlot_shared.domain.id_kinds import UNIQUE_BYTES, Kind, format_id
from sandlot_shared.runtime import telemetry
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement, if_changed

OPERATOR = "operator"
"""In place of a tenant's id: the history of tenants, workers and host lists."""

_INSERT = """
    INSERT INTO events (
        stream_id, version, subject, tenant_id, type, schema_version, at, traceparent, data, actor
    )
    SELECT $1 || region, 1, $2, $3, $4, $5, clock_timestamp(), $6, $7, $8 FROM cell
"""


def record(tenant_id: str, event: ConfigEvent, actor: str | None) -> Statement:
    """Run it in the change's transaction, after the change. `actor` is the id of the caller's key.

    The change's row lock then keeps two events about one thing in the order of their changes.
    """
    stream = format_id(Kind.CHANGE, secrets.token_bytes(UNIQUE_BYTES), region="")
    subject = event.sandbox_id if isinstance(event, LinkCreated | LinkRevoked) else tenant_id
    envelope = event.type, event.schema_version, telemetry.traceparent()
    return Statement(_INSERT, (stream, subject, tenant_id, *envelope, event, actor))


def recorded(change: Statement, tenant_id: str, event: ConfigEvent, actor: str | None) -> Statement:
    """The change and its event as one statement, which returns the rows of the change.

    The change must end in RETURNING. If it returns no row, no event is recorded.
    """
    return if_changed(change, record(tenant_id, event, actor))


async def commit(
    store: Store, change: Statement, tenant_id: str, event: ConfigEvent, actor: str | None
) -> asyncpg.Record | None:
    """Runs `recorded`, and returns the change's first row."""
    text, values = recorded(change, tenant_id, event, actor)
    return await store.pool.fetchrow(text, *values)
