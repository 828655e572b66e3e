"""Links to sandboxes' ports. Only the hash of a link's token is stored."""

import hashlib
from datetime import UTC, datetime, timedelta

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id, new_id
from sandlot_shared.store.config import tenants
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement

MAX_LINKS = 100_000

_INFO = "id, port, key_id, created_at, expires_at"


async def create(
    store: Store, sandbox: Sandbox, port: int, token: str, ttl_s: float, key_id: str
) -> wire.LinkInfo:
    """The link expires with the key, if that comes before `ttl_s`."""
    key = await store.pool.fetchrow("SELECT expires_at FROM active_keys WHERE id = $1", key_id)
    if key is None:
        raise tenants.key_refused()
    link_id, wanted = new_id(Kind.LINK, store.region), datetime.now(UTC) + timedelta(seconds=ttl_s)
    expires_at = min(wanted, key["expires_at"] or wanted)
    change = Statement(
        f"""
        INSERT INTO links (id, hash, key_id, sandbox_id, port, expires_at)
        SELECT $1, $2, $3, $4, $5, $6
        WHERE $7 > (SELECT count(*) FROM active_links WHERE sandbox_id = $4)
        RETURNING {_INFO}
        """,
        (link_id, _hash(token), key_id, sandbox.id, port, expires_at, MAX_LINKS),
    )
    created = events.LinkCreated(link_id, sandbox.id, port, expires_at)
    if (row := await audit.commit(store, change, sandbox.tenant_id, created, key_id)) is None:
        raise RequestError(Code.TOO_MANY, f"a sandbox has at most {MAX_LINKS} links")
    return msgspec.convert(dict(row), wire.LinkInfo)


async def find(store: Store, sandbox_id: str, port: int, token: str) -> wire.LinkInfo | None:
    """None unless the token is that of a working link to this port."""
    query = f"SELECT {_INFO} FROM active_links WHERE hash = $1 AND sandbox_id = $2 AND port = $3"
    row = await store.pool.fetchrow(query, _hash(token), sandbox_id, port)
    return msgspec.convert(dict(row), wire.LinkInfo) if row else None


async def of_sandbox(
    store: Store, sandbox_id: str, *, limit: int, before: tuple[datetime, str] | None
) -> list[wire.LinkInfo]:
    """The links that work, newest first."""
    rows = await store.pool.fetch(
        f"""
        SELECT {_INFO} FROM active_links
        WHERE sandbox_id = $1 AND ((created_at, id) >= ($2, $3)) IS NOT TRUE
        ORDER BY created_at DESC, id DESC LIMIT $4
        """,
        *(sandbox_id, *(before or (None, None)), limit),
    )
    return [msgspec.convert(dict(row), wire.LinkInfo) for row in rows]


async def revoke(store: Store, sandbox: Sandbox, link_id: str, actor: str | None) -> None:
    query = "DELETE FROM links WHERE id = $1 AND sandbox_id = $2 RETURNING id"
    change, revoked = (
        Statement(query, (link_id, sandbox.id)),
        events.LinkRevoked(link_id, sandbox.id),
    )
    if await audit.commit(store, change, sandbox.tenant_id, revoked, actor) is None:
        # Do not echo text that is not an id, because it may be the link's token.
        shown = link_id if is_id(link_id, Kind.LINK) else "of this id; give the id, and not the URL"
        raise RequestError(Code.NOT_FOUND, f"sandbox {sandbox.id} has no link {shown}")


async def prune(store: Store) -> None:
    await store.pool.execute("DELETE FROM links WHERE expires_at < now()")


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
