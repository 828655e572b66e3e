"""Bytes that a caller sends ahead of the request that uses them, perhaps to another api."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store.database import Store

MAX_BYTES_OF_TENANT = 4 * 1024**3

_PART_BYTES = 1024 * 1024


async def put(
    store: Store,
    tenant_id: str,
    key: str,
    chunks: AsyncIterable[bytes],
    check: Callable[[int], Awaitable[None]] | None = None,
) -> None:
    """The key means these bytes once they have all arrived, and `check` has passed their id."""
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
    """What it finds stays for another hour."""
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


async def read(store: Store, staged_id: int) -> AsyncIterator[bytes]:
    query, part = "SELECT data FROM staged_parts WHERE staged_id = $1 AND part = $2", 0
    while data := await store.pool.fetchval(query, staged_id, part):
        yield data
        part += 1


async def forget_old(store: Store) -> None:
    await store.pool.execute("DELETE FROM staged WHERE used_at < now() - interval '1 hour'")


async def _save(store: Store, tenant_id: str, staged_id: int, part: int, data: bytearray) -> None:
    held_bytes = await store.pool.fetchval(
        """
        WITH saved AS (INSERT INTO staged_parts VALUES ($2, $3, $4)),
        counted AS (
            UPDATE staged SET size_bytes = size_bytes + length($4), used_at = now() WHERE id = $2
        )
        SELECT sum(size_bytes) FROM staged WHERE tenant_id = $1
        """,
        *(tenant_id, staged_id, part, data),
    )
    if held_bytes + len(data) > MAX_BYTES_OF_TENANT:
        why = f"a tenant's uploads of the last hour hold at most {MAX_BYTES_OF_TENANT} bytes"
        raise Refusal(Code.TOO_LARGE, why)
