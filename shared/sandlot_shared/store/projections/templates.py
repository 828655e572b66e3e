"""The projection of templates. Each of their versions is a snapshot.

What callers read also has the versions and tags of other regions: see `config.shared_templates`.
"""

import heapq
from collections import defaultdict
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

import msgspec

from sandlot_shared.domain.decider import Decision
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Event, Snapshot
from sandlot_shared.domain.id_kinds import Kind, sibling_id, template_id_of, without_region
from sandlot_shared.domain.placement import Demand, Reservation
from sandlot_shared.domain.template import orders
from sandlot_shared.domain.template.decisions import Command, decide
from sandlot_shared.domain.template.state import Template, evolve, options_of, vm_id_of
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import is_id
from sandlot_shared.store.config import shared_templates
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import variables
from sandlot_shared.store.statements import Statement

_decode = msgspec.json.Decoder(Template).decode
_decode_versions = msgspec.json.Decoder(list[tuple[bool, wire.TemplateVersion]]).decode
_created_at = attrgetter("created_at")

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
_TAGGED = """
    SELECT version_id FROM template_tags
    WHERE (tenant_id, template, tag) = ({tenant}, {name}, {tag})
    ORDER BY rank DESC, version_id DESC LIMIT 1
"""
# The snapshot that a version is, or else its copy.
_SNAPSHOT_OF = """
    SELECT document FROM snapshots WHERE id = version_id AND template_id IS NOT NULL
    UNION ALL
    SELECT document FROM snapshots WHERE tenant_id = {tenant} AND name = {name} || ':' || version_id
    LIMIT 1
"""
_RESOLVE = f"""
    SELECT version_id, ({_SNAPSHOT_OF.format(tenant="$1", name="$2")})
    FROM coalesce(
        (
            SELECT id FROM template_versions
            WHERE $4::text IS NOT NULL AND (tenant_id, template) = ($1, $2) AND starts_with(id, $4)
            LIMIT 1
        ),
        ({_TAGGED.format(tenant="$1", name="$2", tag="$3")})
    ) AS version_id
    WHERE version_id IS NOT NULL
"""
_DESCRIBE = """
    SELECT name, coalesce(
            (SELECT pool_size FROM templates WHERE tenant_id = $1 AND name = found.name), 0
        ),
        ARRAY(
            SELECT DISTINCT ON (tag) tag || ':' || version_id FROM template_tags
            WHERE tenant_id = $1 AND template = found.name ORDER BY tag, rank DESC, version_id DESC
        ),
        (
            SELECT jsonb_agg(jsonb_build_array(place IS NULL, description) ORDER BY place DESC)
            FROM template_versions WHERE tenant_id = $1 AND template = found.name
        )
    FROM (
        SELECT name FROM templates WHERE tenant_id = $1 AND has_versions
        UNION SELECT template FROM foreign_versions WHERE tenant_id = $1
    ) AS found
    WHERE name > $2 AND ($3::text IS NULL OR name = $3) ORDER BY name LIMIT $4
"""


class Version(NamedTuple):
    template: str
    id: str
    snapshot: Snapshot | None
    """None if another region has built it, and this one has no copy yet."""
    copy_operation_id: str | None
    """Of the copy that is under way."""

    @property
    def is_foreign(self) -> bool:
        return self.snapshot is None or self.snapshot.copy_of is not None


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
            # A rebuild has no state before, and shares nothing anew.
            *(_shared(before, after) if before else ()),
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


async def resolve(store: Store, tenant_id: str, reference: str) -> Version:
    """The version that `name`, `name:tag` or `name:version` means. An id wins over a tag."""
    name, _, tag = reference.partition(":")
    tag = tag or wire.DEFAULT_TAG
    # E2B's id of a build does not tell its region.
    id_prefix = without_region(tag) if is_id(tag, Kind.SNAPSHOT) else None
    if (row := await store.pool.fetchrow(_RESOLVE, tenant_id, name, tag, id_prefix)) is None:
        raise RequestError(Code.NOT_FOUND, f"there is no template {name}:{tag}")
    state = snapshots.decode(row[1]) if row[1] else None
    copying = state.operations[0].id if state and state.copy else None
    return Version(name, row[0], state.usable if state else None, copying)


async def snapshot_of(store: Store, tenant_id: str, name: str, version_id: str) -> Snapshot | None:
    """The version itself or its copy, if this region has either."""
    stored = _SNAPSHOT_OF.format(tenant="$1", name="$2")
    query = f"SELECT ({stored}) FROM CAST($3 AS text) AS version_id"
    document = await store.pool.fetchval(query, tenant_id, name, version_id)
    return snapshots.decode(document).usable if document else None


async def is_in_use(store: Store, tenant_id: str, name: str) -> bool:
    """Whether the tenant has a template of this name, or is building its first version here."""
    query = """
        SELECT EXISTS (SELECT FROM templates WHERE id = $1 AND (has_versions OR is_building))
            OR EXISTS (SELECT FROM foreign_versions WHERE tenant_id = $2 AND template = $3)
    """
    template_id = template_id_of(store.region, tenant_id, name)
    return bool(await store.pool.fetchval(query, template_id, tenant_id, name))


async def describe(
    store: Store, tenant_id: str, *, name: str | None = None, after: str = "", limit: int = 1
) -> list[wire.TemplateInfo]:
    """Those that have a version, by name, each with its newest version first."""
    found = []
    for template, pool_size, tags, listed in await store.pool.fetch(
        _DESCRIBE, tenant_id, after, name, limit
    ):
        tags_of = defaultdict[str, list[str]](list)
        for tag, _, version_id in (each.partition(":") for each in tags):
            tags_of[version_id].append(tag)
        own, foreign = list[wire.TemplateVersion](), list[wire.TemplateVersion]()
        for is_foreign, version in _decode_versions(listed):
            version.tags = tags_of[version.id]
            (foreign if is_foreign else own).append(version)
        # A merge keeps this region's versions in the order of its stream, whatever the clocks said.
        foreign.sort(key=_created_at, reverse=True)
        versions = list(heapq.merge(own, foreign, key=_created_at, reverse=True))
        has_pool = any(wire.DEFAULT_TAG in each.tags for each in versions)
        template_id = template_id_of(store.region, tenant_id, template)
        found.append(wire.TemplateInfo(template, pool_size * has_pool, versions, template_id))
    return found


async def pools(store: Store, operators: dict[str, int]) -> dict[str, int]:
    """How many clones of which layers each worker is to keep ready.

    The operator's sizes, by `tenant/template`, win over the tenants' own. Templates that share a
    layer share a pool, of the largest of their sizes. Only an operator's size can be 0.
    """
    rows = await store.pool.fetch(
        f"""
        WITH sizes (owner, wanted, pool_size, is_operators) AS (
            SELECT tenant_id, name, pool_size, false FROM templates WHERE pool_size > 0
            UNION ALL
            SELECT id, split_part(path, '/', 2), size, true
            -- In subqueries, or their lengths would make PostgreSQL plan this at each heartbeat.
            FROM unnest((SELECT $2::text[]), (SELECT $3::integer[])) AS given (path, size)
            JOIN tenants ON tenants.name = split_part(path, '/', 1)
        )
        SELECT layer_id, pool_size FROM sizes,
            LATERAL ({_TAGGED.format(tenant="owner", name="wanted", tag="$1")}) AS latest,
            LATERAL ({_SNAPSHOT_OF.format(tenant="owner", name="wanted")}) AS stored,
            LATERAL (SELECT document->'snapshot'->'layer'->>'id') AS layer (layer_id)
        WHERE layer_id IS NOT NULL ORDER BY is_operators, pool_size
        """,
        *(wire.DEFAULT_TAG, list(operators), list(operators.values())),
    )
    return {row[0]: row[1] for row in rows}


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


def _shared(before: Template, after: Template) -> list[Statement]:
    """Tells other regions of the versions that were added or removed."""
    if before.versions is after.versions:
        return []
    old, new = ({each.id: each for each in state.versions} for state in (before, after))
    statements = []
    for added in new.keys() - old.keys():
        statements += shared_templates.share(
            after.tenant_id, after.name, added, [*new[added].tagged]
        )
    for removed in old.keys() - new.keys():
        statements += shared_templates.remove(after.tenant_id, after.name, removed)
    return statements


def _env_holders(template: Template | None) -> set[str]:
    builds = template.operations if template else ()
    return {vm_id_of(each.id) for each in builds if options_of(each).env_names}


async def _select(store: Store, clause: str, *values: object) -> list[Template]:
    rows = await store.pool.fetch(f"SELECT document FROM templates WHERE {clause}", *values)
    return [_decode(row[0]) for row in rows]
