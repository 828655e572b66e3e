"""Commits an append's events with its other writes, and publishes them.

Appends that consist of the same `Rows` statements commit in groups: one statement writes the rows
of all. If PostgreSQL refuses it, the group is split, so an error reaches only its own append.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import asyncpg
import msgspec

from sandlot_shared.domain.events import Recorded
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import grouper
from sandlot_shared.store.statements import Rows, Statement, as_one, for_rows, guarded

_INSERT = """
    INSERT INTO events (
        stream_id, version, subject, tenant_id, type, schema_version, operation_id, at,
        traceparent, data, actor
    )
    SELECT item->>0, (item->1)::integer, item->>2, item->>3, item->7->>'type', (item->4)::smallint,
        item->7->>'operation_id', (item->>5)::timestamptz, item->>6, item->7, item->>8
    FROM jsonb_array_elements($1) WITH ORDINALITY AS batch (item, place)
    WHERE {guards} ORDER BY place
"""
# An append that must wait long for a lock leaves its group, or the others would wait with it. This
# also ends a deadlock between two groups, whose members come in any order.
_IMPATIENT = Statement("set_config('lock_timeout', '200ms', true) IS NOT NULL", ())


class _Form(NamedTuple):
    """What the members of a group have in common."""

    guard_count: int
    texts: tuple[str, ...]


class _Member(NamedTuple):
    recorded: list[Recorded]
    rows: list[bytes]
    """For each statement, its JSON array without the brackets."""


async def commit(
    store: Store,
    recorded: list[Recorded],
    guards: Sequence[Statement],
    writes: Sequence[Sequence[Statement]],
) -> None:
    """`writes` has the statements of each stream. With one stream it takes one round trip."""
    first, *others = writes
    insert = for_rows(_INSERT, [_row(each) for each in recorded])
    statements = [*guards, insert, *first]
    if not others and all(isinstance(each, Rows) for each in statements):
        form = _Form(len(guards), tuple(each.text for each in statements))
        rows = [msgspec.json.encode(each.values[0])[1:-1] for each in statements]
        with suppress(asyncpg.LockNotAvailableError):
            group = grouper(store, form, _commit_group)
            await group.submit(_Member(recorded, rows), sum(map(len, rows)))
            return
    text, values = as_one([guarded(insert, guards), *first])
    if others:
        # Two streams may write the same row, which one statement cannot do.
        async with store.pool.acquire() as connection, connection.transaction():
            await connection.execute(text, *values)
            for text, values in map(as_one, others):
                await connection.execute(text, *values)
    else:
        await store.pool.execute(text, *values)
    await _publish(store, recorded)


async def _commit_group(store: Store, form: _Form, members: list[_Member]) -> list[None]:
    columns = zip(*(each.rows for each in members), strict=True)
    statements = [
        Statement(text, [msgspec.Raw(b"[%b]" % b",".join(filter(None, rows)))])
        for text, rows in zip(form.texts, columns, strict=True)
    ]
    guards, (insert, *writes) = statements[: form.guard_count], statements[form.guard_count :]
    text, values = as_one([guarded(insert, [_IMPATIENT, *guards]), *writes])
    await store.pool.execute(text, *values)
    await _publish(store, [event for each in members for event in each.recorded])
    return [None] * len(members)


async def _publish(store: Store, recorded: list[Recorded]) -> None:
    if store.publisher:
        await store.publisher.publish(recorded)


def _row(recorded: Recorded) -> tuple[object, ...]:
    return (
        recorded.stream_id,
        recorded.version,
        recorded.subject if recorded.subject != recorded.stream_id else None,
        recorded.tenant_id,
        recorded.event.schema_version,
        recorded.at,
        recorded.traceparent,
        recorded.event,
        recorded.actor,
    )
