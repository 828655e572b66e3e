"""The operator's named lists of hosts, which a policy refers to as `@name`."""

import re
from collections.abc import Iterable

from sandlot_shared.domain import events
from sandlot_shared.domain.egress.entries import BadEntry, parse_entry
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.audit import OPERATOR
from sandlot_shared.store.statements import Statement

# Limited because all lists are sent in the reply to each heartbeat.
MAX_BYTES = 256 * 1024


async def load(store: Store) -> dict[str, list[str]]:
    rows = await store.pool.fetch("SELECT name, entries FROM host_lists ORDER BY name")
    return {row["name"]: row["entries"] for row in rows}


async def put(
    store: Store, name: str, written: Iterable[str], actor: str | None = None
) -> list[str]:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", name):
        message = "a list's name is 1 to 63 lower-case letters, digits and dashes"
        raise RequestError(Code.INVALID_REQUEST, message)
    entries = list(dict.fromkeys(map(_normal, written)))
    if len(repr(await load(store) | {name: entries})) > MAX_BYTES:
        raise RequestError(Code.TOO_LARGE, f"all lists together hold at most {MAX_BYTES} bytes")
    upsert = """
        INSERT INTO host_lists VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET entries = $2
        WHERE host_lists.entries <> $2 OR NOT EXISTS (
            SELECT FROM sync_log WHERE (tenant_id, kind, name) = ($3, 'host_list', $1)
        )
        RETURNING name
    """
    change, event = (
        Statement(upsert, (name, entries, OPERATOR)),
        events.HostListSet(name, tuple(entries)),
    )
    entry = sync_log.changed(OPERATOR, "host_list", [name])
    await sync_log.commit(store, change, entry, [OPERATOR], event, actor)
    return entries


async def remove(store: Store, name: str, actor: str | None = None) -> None:
    change = Statement("DELETE FROM host_lists WHERE name = $1 RETURNING name", (name,))
    entry, event = sync_log.deleted(OPERATOR, "host_list", [name]), events.HostListDeleted(name)
    if not await sync_log.commit(store, change, entry, [OPERATOR], event, actor):
        raise RequestError(Code.NOT_FOUND, f"there is no list {name}")


def _normal(text: str) -> str:
    try:
        return str(parse_entry(text))
    except BadEntry as error:
        raise RequestError(Code.INVALID_REQUEST, f"{text!r} {error}") from None
