"""The tenants and key hashes that one region gives to the others. An id tells its home."""

from datetime import datetime

from msgspec import Struct

from sandlot_shared.ids import Kind, region_of
from sandlot_shared.store.database import Store


class Listing(Struct, array_like=True):
    tenant_id: str
    tenant_name: str
    key_id: str
    hash: bytes
    revoked_at: datetime | None


async def own(store: Store) -> list[Listing]:
    rows = await store.pool.fetch(
        """
        SELECT tenant_id, name, api_keys.id, hash, revoked_at
        FROM api_keys JOIN tenants ON tenants.id = tenant_id ORDER BY api_keys.id
        """
    )
    return [Listing(*row) for row in rows if region_of(row[0], Kind.TENANT) == store.region]


async def take(store: Store, home: str, listings: list[Listing]) -> None:
    """A revocation is never taken back, so listings may come in any order."""
    theirs = [
        each
        for each in listings
        if region_of(each.tenant_id, Kind.TENANT) == region_of(each.key_id, Kind.KEY) == home
    ]
    await store.pool.executemany(
        # A region that has started afresh has the old names under new ids.
        """
        INSERT INTO tenants (id, name)
        SELECT $1, CASE WHEN EXISTS (SELECT FROM tenants WHERE name = $2) THEN $1 ELSE $2 END
        ON CONFLICT DO NOTHING
        """,
        sorted({(each.tenant_id, f"{each.tenant_name}@{home}") for each in theirs}),
    )
    await store.pool.executemany(
        """
        WITH revoked AS (
            UPDATE api_keys SET revoked_at = $4
            WHERE id = $1 AND revoked_at IS NULL AND $4::timestamptz IS NOT NULL
        )
        INSERT INTO api_keys (id, tenant_id, hash, revoked_at) VALUES ($1, $2, $3, $4)
        ON CONFLICT DO NOTHING
        """,
        [(each.key_id, each.tenant_id, each.hash, each.revoked_at) for each in theirs],
    )
