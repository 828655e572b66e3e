"""Tenants' ceilings on network policy and public ports."""

from typing import NamedTuple

import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.egress.ceiling import Bounds, normalize_ceiling
from sandlot_shared.protocol.wire import Ceiling, NetworkPolicy
from sandlot_shared.store.config import host_lists, sync_log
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
    ceiling = normalize_ceiling(ceiling, await host_lists.load(store))
    update = """
        UPDATE tenants SET ceiling = $2 WHERE id = $1 AND ceiling IS DISTINCT FROM $2 RETURNING id
    """
    change, entry = Statement(update, (tenant_id, ceiling)), sync_log.changed(tenant_id, "ceiling")
    event = events.CeilingChanged(tenant_id, ceiling)
    await sync_log.commit(store, change, entry, (tenant_id, audit.OPERATOR), event, actor)
    return ceiling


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
