"""The versions and tags of templates, as regions share them.

A template's stream has only the versions that its own region has built. Those of other regions are
rows of `foreign_versions`, and every tag is a row of `shared_tags`. The views `template_versions`
and `template_tags` put them together.
"""

from collections.abc import Sequence

from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.statements import Statement

_TAG = """
    INSERT INTO shared_tags (tenant_id, template, version_id, name, tag, rank)
    SELECT $1, $2, $3, name, given.tag, greatest(extract(epoch FROM clock_timestamp()) * 1e6, (
        SELECT max(rank) + 1 FROM shared_tags
        WHERE tenant_id = $1 AND template = $2 AND tag = given.tag
    ))
    FROM unnest($4::text[], $5::text[]) AS given (name, tag)
    ON CONFLICT (tenant_id, name) DO UPDATE SET rank = excluded.rank
"""
_WITH_TAG = "shared_tags WHERE tenant_id = $1 AND template = $2 AND tag = $3"
_OBSOLETE = """
    SELECT id FROM snapshots WHERE kind = 'template' AND CASE WHEN template_id IS NULL
        THEN NOT EXISTS (
            SELECT FROM foreign_versions
            WHERE tenant_id = snapshots.tenant_id AND name = snapshots.name
        )
        ELSE EXISTS (
            SELECT FROM sync_log
            WHERE tenant_id = snapshots.tenant_id AND kind = 'version' AND is_deleted
                AND name = (document->'snapshot'->>'template') || ':' || snapshots.id
        )
    END AND tenant_id = coalesce($1, tenant_id)
    ORDER BY created_at
"""


def version_name(template: str, version_id: str) -> str:
    """Of its entry in the sync log, and of its copy. No name that a caller gives has a colon."""
    return f"{template}:{version_id}"


def share(tenant_id: str, template: str, version_id: str, tags: Sequence[str]) -> list[Statement]:
    """Shares the version, and makes these tags mean it."""
    version = version_name(template, version_id)
    names = [f"{version}:{tag}" for tag in tags]
    return [
        sync_log.added(tenant_id, "version", [version]),
        sync_log.changed(tenant_id, "tag", names),
        Statement(_TAG, (tenant_id, template, version_id, names, tags)),
    ]


def untag(tenant_id: str, template: str, tag: str) -> list[Statement]:
    entries = sync_log.DELETED.format(names=f"SELECT tenant_id, 'tag', name FROM {_WITH_TAG}")
    values = tenant_id, template, tag
    return [Statement(entries, values), Statement(f"DELETE FROM {_WITH_TAG}", values)]


def remove(tenant_id: str, template: str, version_id: str) -> list[Statement]:
    version = version_name(template, version_id)
    of_version = "tenant_id = $1 AND name > $2 || ':' AND name < $2 || ';'"
    return [
        sync_log.deleted(tenant_id, "version", [version]),
        Statement(f"DELETE FROM shared_tags WHERE {of_version}", (tenant_id, version)),
        Statement(
            "DELETE FROM foreign_versions WHERE tenant_id = $1 AND name = $2", (tenant_id, version)
        ),
    ]


async def tags_given(store: Store, tenant_id: str, template: str, version_id: str) -> set[str]:
    """Also those that have moved on to another version."""
    query = "SELECT tag FROM shared_tags WHERE tenant_id = $1 AND template = $2 AND version_id = $3"
    return {row[0] for row in await store.pool.fetch(query, tenant_id, template, version_id)}


async def obsolete_snapshots(store: Store, tenant_id: str | None) -> list[str]:
    """Versions that another region has deleted, and copies of versions that are gone."""
    return [row[0] for row in await store.pool.fetch(_OBSOLETE, tenant_id)]
