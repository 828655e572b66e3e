"""Notes each change of shared configuration, in the transaction that makes it.

The log keeps one entry for each name, with the stamp of its last change and no value. Stamps have a
total order, so regions that have seen the same changes agree, in whatever order those came:

1. The generation, which rises when a name is created again after its deletion.
2. A deletion, so that it beats every change of the same generation, whatever the clocks say.
3. The clock. It is the time, but always above that of the change that it replaces. So the wall
   clock decides only between changes that knew nothing of each other.
4. A random number.

Whatever has no entry is this region's alone. An entry stays after a deletion, for good.
"""

from collections.abc import Sequence
from typing import Literal

import asyncpg

from sandlot_shared.domain.events import ConfigEvent
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.statements import Statement

EntryKind = Literal[
    "erasure",
    "confinement",
    "ceiling",
    "revocation",
    "defaults",
    "key",
    "key_use",
    "secret",
    "webhook",
    "host_list",
    "version",
    "tag",
]

_ADD = """
    INSERT INTO sync_log (tenant_id, kind, name, region)
    SELECT named.*, region FROM ({names}) AS named, cell ON CONFLICT (tenant_id, kind, name)
"""
_STAMP = """
    clock = greatest(extract(epoch FROM clock_timestamp()) * 1e6, sync_log.clock + 1),
    nonce = DEFAULT, region = (SELECT region FROM cell), position = NULL
"""
# These two take a query for the tenant's id, the kind and the name.
CHANGED = f"""
    {_ADD} DO UPDATE
    SET generation = sync_log.generation + sync_log.is_deleted::int, is_deleted = false, {_STAMP}
"""
DELETED = f"""
    UPDATE sync_log SET is_deleted = true, {_STAMP}
    WHERE (tenant_id, kind, name) IN ({{names}}) AND NOT is_deleted
"""
_NAMES = "SELECT $1::text, $2::text, unnest($3::text[])"


def changed(tenant_id: str, kind: EntryKind, names: Sequence[str] = ("",)) -> Statement:
    return Statement(CHANGED.format(names=_NAMES), (tenant_id, kind, names))


def added(tenant_id: str, kind: EntryKind, names: Sequence[str]) -> Statement:
    """For what never changes. It does not undo a deletion."""
    return Statement(f"{_ADD.format(names=_NAMES)} DO NOTHING", (tenant_id, kind, names))


def deleted(tenant_id: str, kind: EntryKind, names: Sequence[str]) -> Statement:
    """What was never shared gets no entry, so its namesakes in other regions stay."""
    return Statement(DELETED.format(names=_NAMES), (tenant_id, kind, names))


async def ask_again_for_lost(connection: Connection) -> None:
    """After sealed values were discarded. Other regions still have those that were shared."""
    await connection.execute(
        """
        DELETE FROM sync_log WHERE kind IN ('secret', 'webhook') AND NOT is_deleted
            AND (tenant_id, kind, name) NOT IN (
                SELECT tenant_id, 'secret', name FROM secrets
                UNION ALL SELECT tenant_id, 'webhook', name FROM webhooks
            );
        UPDATE sync_cursors SET position = 0
        """
    )


async def commit(
    store: Store,
    change: Statement,
    entry: Statement,
    histories: Sequence[str],
    event: ConfigEvent,
    actor: str | None,
) -> asyncpg.Record | None:
    """Makes the change and returns its first row. If it has one, its entry and event commit too."""
    async with store.pool.acquire() as connection, connection.transaction():
        if row := await connection.fetchrow(change.text, *change.values):
            for text, values in entry, *(audit.record(each, event, actor) for each in histories):
                await connection.execute(text, *values)
    return row
