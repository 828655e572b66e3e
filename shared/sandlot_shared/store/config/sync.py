"""Reads this region's sync log for another region, and merges another's into it.

A region passes on what it has merged, so a change reaches every region that can reach any that has
it, and a restored region gets its own lost changes back. Merging records no event: a change is in
the history of the region where it was made, and so a subscriber to all regions gets it once.
"""

from typing import Any, get_args

import asyncpg
import msgspec
from msgspec import Struct

from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import confinement, key_revocations
from sandlot_shared.store.config.sync_kinds import ROWS
from sandlot_shared.store.config.sync_log import EntryKind
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.audit import OPERATOR
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.state import erasures

PAGE_SIZE = 200

_KINDS = get_args(EntryKind)
# These only take rights away, and hold no data. So they also go where the tenant may not be.
_UNCONFINED = "('confinement', 'revocation')"
_STAMP = "generation, is_deleted, clock, nonce"
# A restore or a failover may lose the log's end, whose positions are then used again. Each of them
# changes the epoch, and readers start over.
_EPOCH = "(SELECT database_id || ' ' || extract(epoch FROM pg_postmaster_start_time()) FROM cell)"
_END = f"""
    SELECT {_EPOCH}, coalesce((SELECT max(position) FROM sync_log), 0),
        (SELECT position IS NULL FROM sync_log ORDER BY position DESC NULLS FIRST LIMIT 1)
"""
_NUMBER = """
    UPDATE sync_log SET position = nextval('sync_positions') WHERE (tenant_id, kind, name) IN (
        SELECT tenant_id, kind, name FROM sync_log WHERE position IS NULL FOR UPDATE SKIP LOCKED
    )
"""
_PAGE_END = """
    SELECT max(position) FROM (
        SELECT position FROM sync_log WHERE position > $1 ORDER BY position LIMIT $2
    ) AS page
"""
_VALUE = " ".join(
    f"WHEN '{kind}' THEN (SELECT to_jsonb(found) FROM ({rows.read}) AS found)"
    for kind, rows in ROWS.items()
)
# A page also has the entries that restrict its own, wherever those are in the log. So no key works
# in another region before its revocation or its tenant's ceiling does.
_PAGE = f"""
    WITH page AS (SELECT * FROM sync_log WHERE position > $1 AND position <= $2), chosen AS (
        TABLE page
        UNION SELECT * FROM sync_log
        WHERE tenant_id IN (SELECT tenant_id FROM page) AND kind IN ('confinement', 'ceiling')
        UNION SELECT * FROM sync_log WHERE kind = 'revocation' AND (tenant_id, name) IN (
            SELECT unnest(ARRAY[tenant_id, '{OPERATOR}']), name FROM page WHERE kind = 'key'
        )
    ), entry AS (
        -- This collation yields to a column's own, so that each table's index is used.
        SELECT tenant_id, kind, name COLLATE "default", {_STAMP}, region FROM chosen
    )
    SELECT entry.tenant_id, kind, entry.name, {_STAMP}, region,
        CASE WHEN is_allowed THEN split_part(owner.name, '@', 1) END AS tenant_name,
        CASE WHEN NOT is_deleted THEN CASE kind {_VALUE} ELSE '{{}}' END END AS value
    FROM entry LEFT JOIN tenants AS owner ON owner.id = entry.tenant_id,
        coalesce($3 = ANY(owner.regions), true) AS is_allowed
    WHERE (is_allowed OR kind IN {_UNCONFINED})
        AND entry.tenant_id NOT IN (SELECT tenant_id FROM erasures)
    ORDER BY array_position($4::text[], kind)
"""
_NEWS = f"""
    SELECT number FROM jsonb_array_elements($1) WITH ORDINALITY AS page (item, number),
        jsonb_populate_record(NULL::sync_log, item) AS theirs
    WHERE NOT EXISTS (
        SELECT FROM sync_log
        WHERE (tenant_id, kind, name) = (theirs.tenant_id, theirs.kind, theirs.name)
            AND ({_STAMP}) >= (theirs.generation, theirs.is_deleted, theirs.clock, theirs.nonce)
    )
    ORDER BY number
"""
# A region that was reinstalled has its old tenants' names under new ids, so a name may be taken.
_ADD_TENANT = """
    INSERT INTO tenants (id, name)
    SELECT $1, CASE WHEN EXISTS (SELECT FROM tenants WHERE name = $2) THEN $1 ELSE $2 END
    ON CONFLICT (id) DO NOTHING
"""
_IS_ERASED = f"""
    SELECT EXISTS (SELECT FROM erasures WHERE tenant_id = $1) OR EXISTS (
        SELECT FROM sync_log WHERE (tenant_id, kind, name) = ('{OPERATOR}', 'erasure', $1)
    )
"""
_IS_WANTED = f"""
    SELECT $2 IN {_UNCONFINED} OR coalesce($3 = ANY(regions), true) FROM tenants WHERE id = $1
"""
_TAKE = f"""
    INSERT INTO sync_log AS ours SELECT * FROM jsonb_populate_record(NULL::sync_log, $1)
    ON CONFLICT (tenant_id, kind, name) DO UPDATE
    SET ({_STAMP}, region, position) = (
        excluded.generation, excluded.is_deleted, excluded.clock, excluded.nonce, excluded.region,
        NULL
    )
    WHERE (ours.generation, ours.is_deleted, ours.clock, ours.nonce)
        < (excluded.generation, excluded.is_deleted, excluded.clock, excluded.nonce)
    RETURNING true
"""
_ENTRY = "WITH entry AS (SELECT $1::text AS tenant_id, $2::text AS name, $3::jsonb AS value)"


class Cursor(Struct, frozen=True):
    epoch: str = ""
    position: int = 0


class Entry(Struct, frozen=True):
    tenant_id: str
    kind: str
    name: str
    generation: int
    is_deleted: bool
    clock: int
    nonce: int
    region: str


class Change(Struct, frozen=True):
    entry: Entry
    tenant_name: str | None
    value: dict[str, Any] | None
    """With `sealed` in clear, so a page must be encrypted on its way."""


class Page(Struct, frozen=True):
    changes: list[Change]
    next: Cursor
    has_more: bool = False


async def read(store: Store, key: bytes, reader: str, after: Cursor) -> Page:
    """The changes that the region `reader` may have. Without any, it takes one small query."""
    ((epoch, end, has_unnumbered),) = await store.pool.fetch(_END)
    start = after.position if after.epoch == epoch else 0
    if start >= end and not has_unnumbered:
        return Page([], Cursor(epoch, start))
    async with store.pool.acquire() as connection, connection.transaction():
        # Held until commit, so positions become visible in order.
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('sandlot.sync'))")
        await connection.execute(_NUMBER)
        # The planner expects every entry to be of every kind, and would compile for seconds.
        await connection.execute("SET LOCAL jit = off")
        stop = await connection.fetchval(_PAGE_END, start, PAGE_SIZE) or start
        rows = await connection.fetch(_PAGE, start, stop, reader, _KINDS)
        ((same_epoch, end, _),) = await connection.fetch(_END)
    if same_epoch != epoch:
        return Page([], Cursor(), has_more=True)
    # An entry has no row if that was the tag of a version that has been deleted.
    changes = [_opened(key, row) for row in rows if row["value"] or row["is_deleted"]]
    return Page(changes, Cursor(epoch, stop), has_more=stop < end)


async def has_news(store: Store, tenant_id: str, after: Cursor) -> bool:
    """Whether a reader at this cursor lacks a change that the tenant's calls may depend on."""
    query = f"""
        SELECT $1 <> {_EPOCH} OR EXISTS (
            SELECT FROM sync_log WHERE (position > $2 OR position IS NULL)
                AND tenant_id IN ($3, '{OPERATOR}') AND kind <> 'key_use'
        )
    """
    return bool(await store.pool.fetchval(query, after.epoch, after.position, tenant_id))


async def merge(store: Store, key: bytes, page: Page) -> None:
    """Takes the changes that are later than this region's. Safe to repeat, in any order."""
    changes = [each for each in page.changes if each.entry.kind in _KINDS]
    if not changes:
        return
    for (number,) in await store.pool.fetch(_NEWS, [each.entry for each in changes]):
        change = changes[number - 1]
        if change.entry.kind == "erasure":
            await erasures.begin(store, change.entry.name)
        async with store.pool.acquire() as connection, connection.transaction():
            # A caller's change takes the same locks in the other order. This one gives way, before
            # PostgreSQL would look for a deadlock, and is tried again.
            await connection.execute("SET LOCAL lock_timeout = '500ms'")
            if await _admit(store, connection, change) and await connection.fetchval(
                _TAKE, change.entry
            ):
                await _write(store, connection, key, change)


async def load_cursor(store: Store, region: str) -> Cursor:
    query = "SELECT epoch, position FROM sync_cursors WHERE region = $1"
    return Cursor(*(await store.pool.fetchrow(query, region) or ()))


async def known_regions(store: Store) -> list[str]:
    """The other regions that this one has ever heard from."""
    return [row[0] for row in await store.pool.fetch("SELECT region FROM sync_cursors ORDER BY 1")]


async def save_cursor(store: Store, region: str, cursor: Cursor) -> None:
    upsert = """
        INSERT INTO sync_cursors VALUES ($1, $2, $3)
        ON CONFLICT (region) DO UPDATE SET epoch = $2, position = $3
    """
    await store.pool.execute(upsert, region, cursor.epoch, cursor.position)


def _opened(key: bytes, row: asyncpg.Record) -> Change:
    entry = Entry(*(row[field] for field in Entry.__struct_fields__))
    value = msgspec.json.decode(row["value"]) if row["value"] else None
    if value and (context_of := ROWS[row["kind"]].sealing_context):
        sealed = bytes.fromhex(value["sealed"].removeprefix("\\x"))
        value["sealed"] = keys.open_env(key, context_of(entry.tenant_id, entry.name), sealed)
    return Change(entry, row["tenant_name"], value)


async def _admit(store: Store, connection: Connection, change: Change) -> bool:
    """Whether this region may have the change. A tenant's first one adds the tenant."""
    tenant_id = change.entry.tenant_id
    if tenant_id == OPERATOR:
        return True
    if await connection.fetchval(_IS_ERASED, tenant_id):
        return False
    if name := change.tenant_name:
        home = region_of(tenant_id, Kind.TENANT)
        shown = name if home == store.region else f"{name}@{home}"
        await connection.execute(_ADD_TENANT, tenant_id, shown)
    return bool(await connection.fetchval(_IS_WANTED, tenant_id, change.entry.kind, store.region))


async def _write(store: Store, connection: Connection, key: bytes, change: Change) -> None:
    entry, value = change.entry, change.value
    if entry.kind not in ROWS:
        return
    rows = ROWS[entry.kind]
    if value and rows.sealing_context:
        context = rows.sealing_context(entry.tenant_id, entry.name)
        value = value | {"sealed": f"\\x{keys.seal_env(key, context, value['sealed']).hex()}"}
    statement = rows.delete if entry.is_deleted else rows.write
    await connection.execute(f"{_ENTRY} {statement}", entry.tenant_id, entry.name, value)
    if entry.kind in ("key", "revocation"):
        await key_revocations.enforce_merged(store, connection, entry.name)
    elif entry.kind == "confinement":
        await confinement.enforce(connection, entry.tenant_id)
