"""Tenants' ceilings on network policy and public ports. A tenant's home region sets its ceiling."""

from typing import NamedTuple

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.egress.ceiling import Bounds, normalize_ceiling
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol.wire import Ceiling, NetworkPolicy
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import host_lists
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit
from sandlot_shared.store.statements import Statement

_decode = msgspec.json.Decoder(Ceiling).decode


class Exposure(NamedTuple):
    """A policy and a set of public ports, with the sandboxes that have both."""

    network: NetworkPolicy
    public_ports: tuple[int, ...]
    sandbox_ids: list[str]


async def load(store: Store, tenant_id: str) -> Ceiling:
    stored = await store.pool.fetchval("SELECT ceiling FROM tenants WHERE id = $1", tenant_id)
    return _decode(stored) if stored else Ceiling()


async def bounds_of(store: Store, tenant_id: str) -> Bounds:
    ceiling = await load(store, tenant_id)
    return Bounds(ceiling, await host_lists.load(store) if ceiling.allow else {})


async def load_all(store: Store) -> dict[str, Ceiling]:
    """Of the tenants that have one."""
    rows = await store.pool.fetch("SELECT id, ceiling FROM tenants WHERE ceiling IS NOT NULL")
    return {row[0]: ceiling for row in rows if (ceiling := _decode(row[1])) != Ceiling()}


async def put(store: Store, tenant_id: str, ceiling: Ceiling, actor: str | None) -> Ceiling:
    if (home := region_of(tenant_id, Kind.TENANT)) != store.region:
        raise RequestError(Code.INVALID_REQUEST, f"its ceiling is set in its home region, {home}")
    ceiling = normalize_ceiling(ceiling, await host_lists.load(store))
    # The version is a time, so that it still rises after the home region is restored from a backup.
    update = """
        UPDATE tenants SET ceiling = $2, ceiling_version = greatest(
            ceiling_version + 1, (extract(epoch FROM now()) * 1000)::bigint
        )
        WHERE id = $1 AND ceiling IS DISTINCT FROM $2 RETURNING id
    """
    changed = events.CeilingChanged(tenant_id, ceiling)
    await audit.commit_for_both(store, Statement(update, (tenant_id, ceiling)), changed, actor)
    return ceiling


async def import_copy(store: Store, tenant_id: str, ceiling: Ceiling, version: int) -> None:
    """Stores the ceiling from the tenant's home region, unless a later one has arrived first."""
    update = """
        UPDATE tenants SET ceiling = $2, ceiling_version = $3
        WHERE id = $1 AND ceiling_version < $3 RETURNING id
    """
    change = Statement(update, (tenant_id, ceiling, version))
    await audit.commit_for_both(store, change, events.CeilingChanged(tenant_id, ceiling), None)


async def exposures(store: Store, tenant_id: str, only_placed: bool) -> list[Exposure]:
    """Of the tenant's sandboxes that are not deleted, or of those alone that hold a worker."""
    which = "reserved_on IS NOT NULL" if only_placed else "state <> 'deleted'"
    rows = await store.pool.fetch(
        f"""
        SELECT coalesce(document->'spec'->'network', '{{}}'),
            coalesce(document->'spec'->'public_ports', '[]'), array_agg(id)
        FROM sandboxes WHERE tenant_id = $1 AND {which} GROUP BY 1, 2
        """,
        tenant_id,
    )
    decode = msgspec.json.decode
    return [
        Exposure(decode(row[0], type=NetworkPolicy), decode(row[1], type=tuple[int, ...]), row[2])
        for row in rows
    ]
