"""The operator's named lists of hosts, which a policy refers to as `@name`."""

import re
from collections.abc import Iterable

from sandlot_shared.egress.entries import BadEntry, parse_entry
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store.database import Store

# They all travel in the answer to each heartbeat.
MAX_BYTES = 256 * 1024


async def load(store: Store) -> dict[str, list[str]]:
    rows = await store.pool.fetch("SELECT name, entries FROM host_lists ORDER BY name")
    return {row["name"]: row["entries"] for row in rows}


async def put(store: Store, name: str, written: Iterable[str]) -> list[str]:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", name):
        message = "a list's name is 1 to 63 lower-case letters, digits and dashes"
        raise Refusal(Code.INVALID_REQUEST, message)
    entries = list(dict.fromkeys(map(_normal, written)))
    if len(repr(await load(store) | {name: entries})) > MAX_BYTES:
        raise Refusal(Code.TOO_LARGE, f"all lists together hold at most {MAX_BYTES} bytes")
    await store.pool.execute(
        "INSERT INTO host_lists VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET entries = $2",
        name,
        entries,
    )
    return entries


async def remove(store: Store, name: str) -> None:
    if not await store.pool.fetchval("DELETE FROM host_lists WHERE name = $1 RETURNING 1", name):
        raise Refusal(Code.NOT_FOUND, f"there is no list {name}")


def _normal(text: str) -> str:
    try:
        return str(parse_entry(text))
    except BadEntry as error:
        raise Refusal(Code.INVALID_REQUEST, f"{text!r} {error}") from None
