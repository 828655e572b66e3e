"""Uploads that a caller sends before the request that uses them.

They are kept in PostgreSQL, because that request may reach another api.
"""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store.database import Store

MAX_BYTES_OF_TENANT = 4 * 1024**3

_PART_BYTES = 1024 * 1024
# Each upload counts as at least this size, which also limits the number of uploads.
_LEAST_COUNTED_BYTES = 64 * 1024


async def put(
    store: Store,
    tenant_id: str,
    key: str,
    chunks: AsyncIterable[bytes],
    check: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """Stores the chunks under `key`.

    They can be found only after all have arrived and `check`, which is given the upload's id, has
    accepted them.
    """
    query = "INSERT INTO staged (tenant_id, key) VALUES ($1, $2) RETURNING id"
    staged_id = await store.pool.fetchval(query, tenant_id, key)
    part, unsaved = 0, bytearray()
    try:
        async for chunk in chunks:
            unsaved += chunk
            if len(unsaved) >= _PART_BYTES:
                await _save(store, tenant_id, staged_id, part, unsaved)
                part, unsaved = part + 1, bytearray()
        await _save(store, tenant_id, staged_id, part, unsaved)
        if check:
            await check(staged_id)
    except Exception:
        await store.pool.execute("DELETE FROM staged WHERE id = $1", staged_id)
        raise
    await store.pool.execute("UPDATE staged SET is_whole = true WHERE id = $1", staged_id)


async def find(store: Store, tenant_id: str, key: str) -> int | None:
    """Returns the id of the newest complete upload under `key`, and keeps it for another hour."""
    found: int | None = await store.pool.fetchval(
        """
        UPDATE staged SET used_at = now()
        WHERE id = (SELECT max(id) FROM staged WHERE tenant_id = $1 AND key = $2 AND is_whole)
        RETURNING id
        """,
        tenant_id,
        key,
    )
    return found


async def size_of(store: Store, staged_id: int) -> int:
    query = "SELECT size_bytes FROM staged WHERE id = $1"
    return await store.pool.fetchval(query, staged_id) or 0


async def read(store: Store, staged_id: int) -> AsyncIterator[bytes]:
    query, part = "SELECT data FROM staged_parts WHERE staged_id = $1 AND part = $2", 0
    while data := await store.pool.fetchval(query, staged_id, part):
        yield data
        part += 1


async def prune(store: Store) -> None:
    """A queued build reads its uploads at its turn, so they stay for as long as it waits."""
    await store.pool.execute(
        """
        DELETE FROM staged WHERE used_at + interval '1 hour' < least(now(), (
            SELECT min((document#>>'{operations,0,requested_at}')::timestamptz) FROM templates
            WHERE is_building AND templates.tenant_id = staged.tenant_id
        ))
        """
    )


async def _save(store: Store, tenant_id: str, staged_id: int, part: int, data: bytearray) -> None:
    held_bytes = await store.pool.fetchval(
        """
        WITH saved AS (INSERT INTO staged_parts VALUES ($2, $3, $4)),
        counted AS (
            UPDATE staged SET size_bytes = size_bytes + length($4), used_at = now() WHERE id = $2
        )
        SELECT sum(greatest(size_bytes, $5)) FROM staged WHERE tenant_id = $1
        """,
        *(tenant_id, staged_id, part, data, _LEAST_COUNTED_BYTES),
    )
    if held_bytes + len(data) > MAX_BYTES_OF_TENANT:
        why = f"a tenant's uploads of the last hour hold at most {MAX_BYTES_OF_TENANT} bytes"
        raise RequestError(Code.TOO_LARGE, why)
