"""The projection of volumes."""

from datetime import datetime

import msgspec

from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.errors import Code, RequestError, VolumeChanged
from sandlot_shared.domain.events import Event, Volume
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.domain.volume.decisions import Command, decide
from sandlot_shared.domain.volume.state import VolumeState, evolve
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.paging import Conditions
from sandlot_shared.store.projections import layers
from sandlot_shared.store.statements import Statement

decode = msgspec.json.Decoder(VolumeState).decode

_UPSERT = """
    INSERT INTO volumes (id, tenant_id, name, created_at, size_mib, writer_id, document)
    VALUES ($1, $2, $3, $4, $5, $6, $7)
    ON CONFLICT (id) DO UPDATE SET (name, writer_id, document) = ($3, $6, $7)
"""


class VolumeAggregate(Aggregate[VolumeState]):
    kind = Kind.VOLUME
    tables = ("volumes",)

    async def load(self, store: Store, resource_id: str) -> VolumeState | None:
        return next(iter(await _select(store, "id = $1", resource_id)), None)

    async def decide(
        self, store: Store, state: VolumeState | None, command: Command, now: datetime
    ) -> Decision:
        return decide(state, command, now)

    def evolve(self, state: VolumeState | None, event: Event, at: datetime) -> VolumeState:
        return evolve(state, event, at)

    def rows(self, before: VolumeState | None, after: VolumeState) -> list[Statement]:
        columns = (
            after.id,
            after.tenant_id,
            None if after.is_deleted else after.volume.name,
            after.created_at,
            after.volume.size_mib,
            after.writer.id if after.writer else None,
            after,
        )
        return [Statement(_UPSERT, columns)]

    def explain(self, constraint: str | None, state: VolumeState) -> RequestError | None:
        if constraint == "volumes_name":
            message = f"name: another volume is called {state.volume.name}"
            return RequestError(Code.NAME_TAKEN, message)
        return explain_guard(constraint)


VOLUMES = VolumeAggregate()


def borrow(volume: Volume) -> list[Statement]:
    """The guard for a request that begins with this version, which a commit may replace."""
    return [layers.borrow(volume.id, volume.layer.id, "volume_changed")] if volume.layer else []


def quota_guard(tenant_id: str, more_mib: int) -> Statement:
    return Statement("check_volume_quota($1, $2)", (tenant_id, more_mib))


def explain_guard(constraint: str | None) -> RequestError | None:
    if constraint == "volume_changed":
        return VolumeChanged(Code.UNAVAILABLE, "a volume has just changed; try again")
    if constraint == "volume_quota":
        message = "this would pass the tenant's quota for volumes, volume_mib; delete some first"
        return RequestError(Code.TOO_MANY, message)
    return None


async def resolve(store: Store, tenant_id: str, reference: str) -> VolumeState:
    """By its id or its name. A prefix would make a mistyped name mean another volume."""
    own = "tenant_id = $1 AND name IS NOT NULL AND (id = $2 OR name = $2) ORDER BY id = $2 DESC"
    if found := await _select(store, own, tenant_id, reference):
        return found[0]
    raise RequestError(Code.NOT_FOUND, f"there is no volume {reference}")


async def search(
    store: Store,
    tenant_id: str,
    *,
    limit: int,
    before: tuple[datetime, str] | None = None,
    name: str | None = None,
) -> list[VolumeState]:
    """Newest first."""
    where = Conditions()
    where.add("tenant_id = {} AND name IS NOT NULL", tenant_id)
    where.add("name = {}", name)
    return await _select(store, where.page(before, limit), *where.values)


async def _select(store: Store, clause: str, *values: object) -> list[VolumeState]:
    rows = await store.pool.fetch(f"SELECT document FROM volumes WHERE {clause}", *values)
    return [decode(row[0]) for row in rows]
