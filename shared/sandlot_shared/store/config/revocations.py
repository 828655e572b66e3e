"""The workers and the readers of tenants' streams whose bus credentials are revoked.

A revoked name is never used again, and its holder comes back under a new one. Subjects, consumers,
streams and a worker's key all derive from that name. So old credentials open nothing new, even on
a NATS server that still admits them.
"""

import hashlib
import re
import secrets
from typing import Literal

from sandlot_shared.domain import events
from sandlot_shared.store.database import Store
from sandlot_shared.store.grouping import lookup
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement

Holder = Literal["worker", "reader"]

_GENERATION = re.compile(r"--[0-9]{1,4}$")
# A worker's id has up to 63 characters, and its generation takes up to 6 of them.
_MAX_STEM = 57


def worker_revoked(worker_id: str, actor: str | None) -> Statement:
    """Records the revocation and its event, unless the worker is revoked already."""
    insert = """
        INSERT INTO revocations (kind, name) VALUES ('worker', $1)
        ON CONFLICT DO NOTHING RETURNING name
    """
    change = Statement(insert, (worker_id,))
    return audit.recorded(change, audit.OPERATOR, events.WorkerRevoked(worker_id), actor)


async def revoke_worker(store: Store, worker_id: str, actor: str | None = None) -> None:
    """Its grace period still runs out first, since it may hold a lease on its VMs."""
    text, values = worker_revoked(worker_id, actor)
    async with store.pool.acquire() as connection, connection.transaction():
        silence = "UPDATE workers SET live_until = least(live_until, now()) WHERE id = $1"
        await connection.execute(silence, worker_id)
        await connection.execute(text, *values)


async def is_worker_revoked(store: Store, worker_id: str) -> bool:
    query = "SELECT true FROM revocations WHERE kind = 'worker' AND name = $1"
    return bool(await lookup(store, query, worker_id))


def stem_of(worker_id: str) -> str:
    """What all generations of one host's worker have in common."""
    stem = _GENERATION.sub("", worker_id)
    if len(stem) <= _MAX_STEM:
        return stem
    return f"{stem[: _MAX_STEM - 9]}-{hashlib.sha256(stem.encode()).hexdigest()[:8]}"


async def usable_worker_id(store: Store, wanted: str) -> str:
    """`wanted`, or if that is revoked, the first of `NAME--2`, `NAME--3`... that is not."""
    worker_id, generation = wanted, 1
    while await is_worker_revoked(store, worker_id):
        generation += 1
        worker_id = f"{stem_of(wanted)}--{generation}"
    return worker_id


async def revoke_reader(store: Store, tenant_id: str, actor: str | None = None) -> None:
    """Revokes all credentials for the tenant's stream. The stream moves to a new name and token."""
    retire = """
        INSERT INTO revocations (kind, name)
        SELECT 'reader', coalesce(stream_reader, id) FROM tenants WHERE id = $1 FOR NO KEY UPDATE
    """
    rename = """
        UPDATE tenants SET stream_reader = id || '-' || $2, stream_token = DEFAULT
        WHERE id = $1 RETURNING id
    """
    change = Statement(rename, (tenant_id, secrets.token_hex(4)))
    revoked = events.TenantStreamRevoked(tenant_id)
    text, values = audit.recorded(change, audit.OPERATOR, revoked, actor)
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute(retire, tenant_id)
        await connection.execute(text, *values)


async def reader_of(store: Store, tenant_id: str) -> str:
    query = "SELECT coalesce(stream_reader, id) FROM tenants WHERE id = $1"
    return str(await store.pool.fetchval(query, tenant_id))


async def names(store: Store, kind: Holder) -> list[str]:
    """Newest first."""
    query = "SELECT name FROM revocations WHERE kind = $1 ORDER BY revoked_at DESC, name"
    return [row[0] for row in await store.pool.fetch(query, kind)]
