"""Backups that have not been released, and the layers that they protect from collection.

A backup learns its layers from the snapshot that it dumps, and can list them only afterwards. So it
pauses collection from before that snapshot until the list is committed. An order to collect that
went out earlier names only layers that were already dead, which the snapshot does not use.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

from msgspec import Struct

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection

# A backup that was killed before it listed its layers pauses collection for no longer than this.
_LONGEST_PAUSE = timedelta(minutes=10)


class LayerRef(Struct, frozen=True, array_like=True, order=True):
    tenant_id: str
    family: str
    id: str


class Layers(Struct, frozen=True):
    of_tenants: list[LayerRef]
    public: list[str]


class Backup(Struct, frozen=True):
    id: str
    location: str
    has_layers: bool
    """Whether its folder has a copy of the layers. If not, it needs the store."""
    tenant_ids: list[str]
    started_at: datetime
    finished_at: datetime | None
    protected_layers: int


async def begin(store: Store, location: str, has_layers: bool) -> str:
    """Pauses collection until `protect`. Returns the backup's id."""
    await store.pool.execute(
        """
        INSERT INTO backups (id, location, has_layers, tenant_ids, pauses_collection_until)
        VALUES ($1, $2, $3, ARRAY(SELECT id FROM tenants), now() + $4::interval)
        """,
        *(backup_id := new_id(Kind.BACKUP, store.region), location, has_layers, _LONGEST_PAUSE),
    )
    return backup_id


async def layers_in_use(connection: Connection) -> Layers:
    rows = await connection.fetch(
        """
        SELECT DISTINCT tenant_id, family, layer_id, public_layers
        FROM layer_uses, LATERAL (
            SELECT tenant_id FROM events WHERE stream_id = holder_id COLLATE "C" LIMIT 1
        ) AS holder
        WHERE stored
        """
    )
    public = {digest for row in rows for digest in row["public_layers"]}
    return Layers(sorted({LayerRef(*row[:3]) for row in rows}), sorted(public))


async def protect(store: Store, backup_id: str, layers: Layers) -> None:
    """Lists the backup's layers, and lets collection go on."""
    is_in_time = await store.pool.fetchval(
        """
        WITH listed AS (
            UPDATE backups SET pauses_collection_until = NULL, public_layers = $3,
                tenant_ids = ARRAY(SELECT unnest(tenant_ids) UNION SELECT id FROM tenants)
            WHERE id = $1 AND pauses_collection_until > now() + interval '1 minute' RETURNING id
        ), added AS (
            INSERT INTO backup_layers (backup_id, tenant_id, family, layer_id)
            SELECT id, each->>0, each->>1, each->>2 FROM listed, jsonb_array_elements($2) AS each
        )
        SELECT true FROM listed
        """,
        *(backup_id, layers.of_tenants, layers.public),
    )
    if not is_in_time:
        message = f"the backup {backup_id} was released, or took too long to list its layers"
        raise RequestError(Code.WRONG_STATE, message)


async def finish(store: Store, backup_id: str) -> None:
    query = "UPDATE backups SET finished_at = now() WHERE id = $1 RETURNING true"
    if not await store.pool.fetchval(query, backup_id):
        raise RequestError(Code.WRONG_STATE, f"the backup {backup_id} was released while it ran")


async def release(store: Store, backup_ids: Collection[str]) -> None:
    await store.pool.execute(
        """
        WITH gone AS (DELETE FROM backups WHERE id = ANY($1))
        UPDATE released_layers SET look_at = now() WHERE layer_id IN (
            SELECT layer_id FROM released_layers
            WHERE layer_id IN (SELECT layer_id FROM backup_layers WHERE backup_id = ANY($1))
            ORDER BY layer_id FOR UPDATE
        )
        """,
        list(backup_ids),
    )


async def list_backups(store: Store, tenant_id: str | None = None) -> list[Backup]:
    """Oldest first. With a tenant, only those that hold its data."""
    rows = await store.pool.fetch(
        """
        SELECT id, location, has_layers, tenant_ids, started_at, finished_at,
            cardinality(public_layers)
                + (SELECT count(*) FROM backup_layers WHERE backup_id = backups.id)
        FROM backups WHERE $1::text IS NULL OR $1 = ANY(tenant_ids) ORDER BY started_at
        """,
        tenant_id,
    )
    return [Backup(*row) for row in rows]


async def oldest_age_s(store: Store) -> float:
    query = "SELECT extract(epoch FROM now() - min(started_at)) FROM backups"
    return float(await store.pool.fetchval(query) or 0)
