"""Which regions a tenant may use. None of its data is sent to any other."""

from collections.abc import Iterable

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.pool import Connection

_IS_OUTSIDE = "SELECT region <> ALL(regions) FROM tenants, cell WHERE id = $1"
_CAME_FROM_ELSEWHERE = """
    tenant_id = $1 AND name IN (
        SELECT name FROM sync_log
        WHERE tenant_id = $1 AND kind = '{kind}' AND region <> (SELECT region FROM cell)
    )
"""
_LEAVE = (
    f"DELETE FROM secrets WHERE {_CAME_FROM_ELSEWHERE.format(kind='secret')}",
    f"DELETE FROM webhooks WHERE {_CAME_FROM_ELSEWHERE.format(kind='webhook')}",
    "DELETE FROM foreign_versions WHERE tenant_id = $1",
    "DELETE FROM shared_tags WHERE tenant_id = $1",
    # What stays is no longer shared, so that to delete it here leaves the other regions' alone.
    """
    DELETE FROM sync_log
    WHERE tenant_id = $1 AND kind IN ('secret', 'webhook', 'version', 'tag') AND NOT is_deleted
    """,
)


async def load(store: Store, tenant_id: str) -> list[str] | None:
    """None if the tenant may use every region."""
    query = "SELECT regions FROM tenants WHERE id = $1"
    regions: list[str] | None = await store.pool.fetchval(query, tenant_id)
    return regions


async def allowed(store: Store, tenant_id: str, regions: Iterable[str]) -> list[str]:
    """Those of `regions` that the tenant may use, in the same order."""
    confined_to = await load(store, tenant_id)
    return [each for each in regions if confined_to is None or each in confined_to]


async def require(store: Store, tenant_id: str, *regions: str) -> None:
    confined_to = await load(store, tenant_id)
    for region in regions:
        if confined_to is not None and region not in confined_to:
            raise refusal(region, confined_to)


async def put(store: Store, tenant_id: str, regions: list[str] | None, actor: str | None) -> None:
    update = """
        UPDATE tenants SET regions = $2 WHERE id = $1 AND regions IS DISTINCT FROM $2 RETURNING true
    """
    event = events.ConfinementChanged(tenant_id, tuple(regions) if regions else None)
    async with store.pool.acquire() as connection, connection.transaction():
        if await connection.fetchval(update, tenant_id, regions):
            recorded = (audit.record(each, event, actor) for each in (tenant_id, audit.OPERATOR))
            for text, values in sync_log.changed(tenant_id, "confinement"), *recorded:
                await connection.execute(text, *values)
            await enforce(connection, tenant_id)


async def enforce(connection: Connection, tenant_id: str) -> None:
    """Run it in the transaction that changes the tenant's regions, in every region."""
    if await connection.fetchval(_IS_OUTSIDE, tenant_id):
        for statement in _LEAVE:
            await connection.execute(statement, tenant_id)
    # A region that is allowed from now on has skipped these entries, so they are offered again. It
    # must not deliver the events that it had when it was allowed before.
    await connection.execute("UPDATE sync_log SET position = NULL WHERE tenant_id = $1", tenant_id)
    restart = "UPDATE webhooks SET shared_at = now() WHERE tenant_id = $1 AND shared_at IS NOT NULL"
    await connection.execute(restart, tenant_id)
    # Only its owner can have a replica dropped, and it seldom looks at one that is current.
    await connection.execute(
        "UPDATE replications SET due_at = now() WHERE tenant_id = $1", tenant_id
    )


def refusal(region: str, confined_to: Iterable[str]) -> RequestError:
    why = f"this tenant is confined to {', '.join(confined_to)}, and may not use {region}"
    return RequestError(Code.PERMISSION_DENIED, why)
