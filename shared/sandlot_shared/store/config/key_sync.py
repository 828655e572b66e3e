"""Copies tenants, their settings and key hashes between regions. A tenant's id names its home."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct, json

from sandlot_shared.protocol.wire import Ceiling, Defaults
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import ceilings, defaults
from sandlot_shared.store.database import Store
from sandlot_shared.store.state import erasures


class KeyRecord(Struct, array_like=True):
    tenant_id: str
    tenant_name: str
    key_id: str
    hash: bytes
    revoked_at: datetime | None
    label: str = ""
    scopes: Sequence[str] = ("manage",)
    expires_at: datetime | None = None
    ceiling: tuple[Ceiling, int] | None = None
    """The tenant's ceiling and its version, on the tenant's first record alone."""
    is_erased: bool = False
    """Such a record has no key. It says that the tenant's home region has erased it."""
    defaults: tuple[Defaults, int] | None = None
    """As `ceiling`."""


async def export_keys(store: Store) -> list[KeyRecord]:
    """The keys of the tenants whose home is this region.

    An expired one is left out, since every region that has it knows its expiry.
    """
    rows = await store.pool.fetch(
        """
        SELECT tenant_id, name, api_keys.id, hash, revoked_at, label, scopes, expires_at
        FROM api_keys JOIN tenants ON tenants.id = tenant_id
        WHERE expires_at IS NULL OR expires_at > now() ORDER BY api_keys.id
        """
    )
    erased = await erasures.tenant_ids(store)
    records = [
        KeyRecord(*row)
        for row in rows
        if region_of(row[0], Kind.TENANT) == store.region and row[0] not in erased
    ]
    first_of = {each.tenant_id: each for each in reversed(records)}
    query = "SELECT id, ceiling, ceiling_version FROM tenants WHERE ceiling IS NOT NULL"
    for tenant_id, ceiling, version in await store.pool.fetch(query):
        if tenant_id in first_of:
            first_of[tenant_id].ceiling = json.decode(ceiling, type=Ceiling), version
    query = "SELECT id, defaults, defaults_version FROM tenants WHERE defaults IS NOT NULL"
    for tenant_id, stored, version in await store.pool.fetch(query):
        if tenant_id in first_of:
            first_of[tenant_id].defaults = json.decode(stored, type=Defaults), version
    return records + [
        KeyRecord(each, "", "", b"", None, is_erased=True)
        for each in sorted(erased)
        if region_of(each, Kind.TENANT) == store.region
    ]


async def import_keys(store: Store, home: str, records: list[KeyRecord]) -> None:
    """Stores the keys that the region `home` exported.

    Neither a revocation nor an erasure is ever undone, so exports may arrive in any order.
    """
    erased = await erasures.tenant_ids(store)
    for tenant_id in {each.tenant_id for each in records if each.is_erased} - erased:
        if region_of(tenant_id, Kind.TENANT) == home:
            await erasures.begin(store, tenant_id)
    theirs = [
        each
        for each in records
        if region_of(each.tenant_id, Kind.TENANT) == region_of(each.key_id, Kind.KEY) == home
        and each.tenant_id not in erased
    ]
    await store.pool.executemany(
        # A region that was reinstalled has its old tenant names under new ids, so fall back on the
        # id when the name is taken.
        """
        INSERT INTO tenants (id, name)
        SELECT $1, CASE WHEN EXISTS (SELECT FROM tenants WHERE name = $2) THEN $1 ELSE $2 END
        ON CONFLICT DO NOTHING
        """,
        sorted({(each.tenant_id, f"{each.tenant_name}@{home}") for each in theirs}),
    )
    # Ceilings go first, so that no key works here before its tenant's ceiling does.
    for each in theirs:
        if each.ceiling:
            await ceilings.import_copy(store, each.tenant_id, *each.ceiling)
        if each.defaults:
            await defaults.import_copy(store, each.tenant_id, *each.defaults)
    await store.pool.executemany(
        """
        WITH changed AS (
            UPDATE api_keys
            SET revoked_at = coalesce(revoked_at, $4), label = $5, scopes = $6, expires_at = $7
            WHERE id = $1 AND (revoked_at, label, scopes, expires_at)
                IS DISTINCT FROM (coalesce(revoked_at, $4), $5, $6, $7)
        )
        INSERT INTO api_keys (id, tenant_id, hash, revoked_at, label, scopes, expires_at)
        VALUES ($1, $2, $3, $4::timestamptz, $5::text, $6::text[], $7::timestamptz)
        ON CONFLICT DO NOTHING
        """,
        [
            (e.key_id, e.tenant_id, e.hash, e.revoked_at, e.label, e.scopes, e.expires_at)
            for e in theirs
        ],
    )
