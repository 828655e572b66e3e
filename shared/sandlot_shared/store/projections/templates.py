"""The projection of templates. Each of their versions is a snapshot."""

from collections import defaultdict
from datetime import datetime
from itertools import groupby

import msgspec

from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Event, Snapshot
from sandlot_shared.domain.id_kinds import Kind, sibling_id, template_id_of
from sandlot_shared.domain.placement import Demand, Reservation
from sandlot_shared.domain.template import orders
from sandlot_shared.domain.template.decisions import Command, decide
from sandlot_shared.domain.template.state import Template, evolve, options_of, vm_id_of
from sandlot_shared.protocol import wire
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import variables
from sandlot_shared.store.statements import Statement

_decode = msgspec.json.Decoder(Template).decode

_UPSERT = """
    INSERT INTO templates (
        id, tenant_id, name, has_versions, tags, pool_size, is_building, reserved_on,
        active_since, stage, document
    )
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
    ON CONFLICT (id) DO UPDATE
    SET (has_versions, tags, pool_size, is_building, reserved_on, active_since, stage, document)
        = ($4, $5, $6, $7, $8, $9, $10, $11)
"""


class TemplateAggregate(Aggregate[Template]):
    kind = Kind.TEMPLATE
    tables = ("templates",)

    async def load(self, store: Store, resource_id: str) -> Template | None:
        return next(iter(await _select(store, "id = $1", resource_id)), None)

    async def decide(
        self, store: Store, state: Template | None, command: Command, now: datetime
    ) -> Decision:
        return decide(state, command, now)

    def evolve(self, state: Template | None, event: Event, at: datetime) -> Template:
        return evolve(state, event, at)

    def rows(self, before: Template | None, after: Template) -> list[Statement]:
        vm, build = after.running_vm, after.active
        running = (vm.worker_id, build.started_at, build.stage) if vm and build else (None,) * 3
        keys = after.id, after.tenant_id, after.name
        facts = bool(after.versions), after.tags, after.pool_size, bool(after.operations)
        return [
            Statement(_UPSERT, (*keys, *facts, *running, after)),
            *variables.erase(_env_holders(before) - _env_holders(after)),
        ]

    def demand(self, state: Template) -> Demand | None:
        return orders.demand_of(state)

    def reservation(self, state: Template) -> Reservation | None:
        return orders.reservation_of(state)

    def places_wanted(self, before: Template | None, after: Template) -> int:
        """Only a new request counts against the queue's limit.

        The next build joins the queue when one ends, and a full queue must not prevent that end.
        """
        is_request = before is None or len(after.operations) > len(before.operations)
        return super().places_wanted(before, after) if is_request else 0


TEMPLATES = TemplateAggregate()


async def resolve(store: Store, tenant_id: str, reference: str) -> Snapshot:
    """The version that `name`, `name:tag` or `name:version` means. An id wins over a tag."""
    name, _, tag = reference.partition(":")
    document = await store.pool.fetchval(
        """
        SELECT document FROM snapshots WHERE template_id = $1
            AND id = ANY(ARRAY[$2, (SELECT tags->>$2 FROM templates WHERE id = $1)])
        ORDER BY id = $2 DESC LIMIT 1
        """,
        template_id_of(store.region, tenant_id, name),
        tag or wire.DEFAULT_TAG,
    )
    if document is None or (version := snapshots.decode(document).usable) is None:
        raise RequestError(Code.NOT_FOUND, f"there is no template {name}:{tag or wire.DEFAULT_TAG}")
    return version


async def is_in_use(store: Store, tenant_id: str, name: str) -> bool:
    """Whether the tenant has a template of this name, or is building its first version."""
    query = "SELECT has_versions OR is_building FROM templates WHERE id = $1"
    return bool(await store.pool.fetchval(query, template_id_of(store.region, tenant_id, name)))


async def describe(
    store: Store, tenant_id: str, *, name: str | None = None, after: str = "", limit: int = 1
) -> list[wire.TemplateInfo]:
    """Those that have a version, by name, each with its newest version first."""
    rows = await store.pool.fetch(
        """
        WITH found AS (
            SELECT id, name, tags, pool_size, document->'versions' AS versions FROM templates
            WHERE tenant_id = $1 AND has_versions AND name > $2 AND name = coalesce($3, name)
            ORDER BY name LIMIT $4
        )
        SELECT found.id, found.name, pool_size, CASE WHEN place = 1 THEN tags END AS tags,
            (document->'snapshot'->'size') || jsonb_build_object(
                'id', snapshots.id,
                'stored_bytes', document->'snapshot'->'layer'->'stored_bytes',
                'created_at', document->'snapshot'->'created_at'
            ) AS version
        FROM found, jsonb_array_elements(versions) WITH ORDINALITY AS listed (item, place)
        JOIN snapshots ON snapshots.id = item->>'id'
        ORDER BY found.name, place
        """,
        *(tenant_id, after, name, limit),
    )
    found = []
    for template_id, group in groupby(rows, lambda row: row["id"]):
        oldest, *newer = group
        tags, tags_of = msgspec.json.decode(oldest["tags"]), defaultdict[str, list[str]](list)
        for tag in sorted(tags):
            tags_of[tags[tag]].append(tag)
        versions = []
        for row in *reversed(newer), oldest:
            versions.append(
                version := msgspec.json.decode(row["version"], type=wire.TemplateVersion)
            )
            version.tags = tags_of[version.id]
        pool_size = oldest["pool_size"] if wire.DEFAULT_TAG in tags else 0
        found.append(wire.TemplateInfo(oldest["name"], pool_size, versions, template_id))
    return found


async def pools(store: Store, operators: dict[str, int]) -> dict[str, int]:
    """How many clones of which layers each worker is to keep ready.

    The operator's sizes, by `tenant/template`, win over the tenants' own. Templates that share a
    layer share a pool, of the largest of their sizes.
    """
    rows = await store.pool.fetch(
        """
        WITH sizes AS (
            SELECT tags, pool_size, false AS is_operators FROM templates WHERE pool_size > 0
            UNION ALL
            SELECT tags, size, true FROM unnest($2::text[], $3::integer[]) AS wanted (path, size)
            JOIN tenants ON tenants.name = split_part(path, '/', 1)
            JOIN templates ON tenant_id = tenants.id AND templates.name = split_part(path, '/', 2)
            WHERE has_versions
        )
        SELECT document->'snapshot'->'layer'->>'id', pool_size
        FROM sizes JOIN snapshots ON id = tags->>$1 ORDER BY is_operators, pool_size
        """,
        *(wire.DEFAULT_TAG, list(operators), list(operators.values())),
    )
    sizes = {row[0]: row[1] for row in rows}
    return {layer_id: size for layer_id, size in sizes.items() if size}


async def id_of_build_vm(store: Store, vm_id: str) -> str | None:
    """The id of the template whose build has, or had, this VM."""
    query = "SELECT document->>'target_id' FROM operations WHERE id = $1"
    template_id: str | None = await store.pool.fetchval(query, sibling_id(Kind.OPERATION, vm_id))
    return template_id


async def building(store: Store) -> list[Template]:
    """Every tenant's templates that have a build queued or running."""
    return await _select(store, "is_building")


async def reserved_on(store: Store, worker_id: str) -> list[Template]:
    """Those whose build has a VM on this worker."""
    return await _select(store, "reserved_on = $1", worker_id)


async def due(store: Store, active_since: datetime) -> list[Template]:
    """Those whose build has a VM, and has been in its present stage since `active_since`."""
    return await _select(store, "is_building AND active_since <= $1", active_since)


async def in_transfer(store: Store) -> list[Template]:
    return await _select(store, "is_building AND stage IN ('store', 'fetch')")


def _env_holders(template: Template | None) -> set[str]:
    builds = template.operations if template else ()
    return {vm_id_of(each.id) for each in builds if options_of(each).env_names}


async def _select(store: Store, clause: str, *values: object) -> list[Template]:
    rows = await store.pool.fetch(f"SELECT document FROM templates WHERE {clause}", *values)
    return [_decode(row[0]) for row in rows]
