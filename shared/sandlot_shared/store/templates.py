"""The projection of templates, each of whose versions is a snapshot."""

from itertools import groupby

import msgspec

from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Snapshot
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import snapshots
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection


async def write(connection: Connection, before: Sandbox | None, after: Sandbox) -> None:
    old, new = _versions(before), _versions(after)
    for snapshot_id in sorted(old.keys() | new.keys()):
        if (version := new.get(snapshot_id)) != old.get(snapshot_id):
            await connection.execute(
                "DELETE FROM template_tags WHERE snapshot_id = $1", snapshot_id
            )
            if version:
                facts = (after.tenant_id, version.template, version.layer.id, version.pool_size)
                tags = {"": version.created_at, **version.tagged_at}
                await connection.executemany(
                    "INSERT INTO template_tags VALUES ($1, $2, $4, $5, $3, $6, $7)",
                    [(snapshot_id, tag, at, *facts) for tag, at in tags.items()],
                )


async def resolve(store: Store, tenant_id: str, reference: str) -> tuple[Sandbox, Snapshot]:
    """`name`, `name:tag` or `name:version`, with the sandbox whose stream holds that version."""
    name, _, tag = reference.partition(":")
    snapshot_id = await store.pool.fetchval(
        """
        SELECT snapshot_id FROM template_tags
        WHERE tenant_id = $1 AND template = $2 AND (tag = $3 OR snapshot_id = $3)
        ORDER BY snapshot_id = $3 DESC, tagged_at DESC, snapshot_id DESC LIMIT 1
        """,
        tenant_id,
        name,
        tag or wire.DEFAULT_TAG,
    )
    if snapshot_id is None:
        raise Refusal(Code.NOT_FOUND, f"there is no template {name}:{tag or wire.DEFAULT_TAG}")
    return await snapshots.resolve(store, tenant_id, snapshot_id)


async def describe(
    store: Store, tenant_id: str, *, name: str | None = None, after: str = "", limit: int = 1
) -> list[wire.TemplateInfo]:
    """By name, each with its newest version first."""
    rows = await store.pool.fetch(
        """
        SELECT template, pool_size, document, ARRAY(
            SELECT tag FROM current_tags WHERE snapshot_id = versions.snapshot_id ORDER BY tag
        ) AS tags
        FROM template_tags AS versions JOIN snapshots ON id = snapshot_id
        WHERE versions.tenant_id = $1 AND tag = '' AND template IN (
            SELECT DISTINCT template FROM template_tags
            WHERE tenant_id = $1 AND template > $2 AND template = coalesce($3, template)
            ORDER BY template LIMIT $4
        )
        ORDER BY template, tagged_at DESC
        """,
        *(tenant_id, after, name, limit),
    )
    found = []
    for template, group in groupby(rows, lambda row: row["template"]):
        info = wire.TemplateInfo(template, 0, [])
        for row in group:
            version = msgspec.json.decode(row["document"], type=wire.TemplateVersion)
            version.tags = row["tags"]
            info.versions.append(version)
            info.pool_size += row["pool_size"] * (wire.DEFAULT_TAG in version.tags)
        found.append(info)
    return found


async def pools(store: Store, operators: dict[str, int]) -> dict[str, int]:
    """How many clones of which layers each worker is to keep ready.

    The operator's sizes, by `tenant/template`, win over the tenants' own.
    """
    query = "SELECT layer_id, pool_size FROM current_tags WHERE tag = $1 AND pool_size > 0"
    sizes = {row[0]: row[1] for row in await store.pool.fetch(query, wire.DEFAULT_TAG)}
    if operators:
        rows = await store.pool.fetch(
            """
            SELECT layer_id, wanted FROM unnest($2::text[]) AS wanted
            JOIN tenants ON name = split_part(wanted, '/', 1)
            JOIN current_tags ON (tenant_id, template, tag) = (id, split_part(wanted, '/', 2), $1)
            """,
            *(wire.DEFAULT_TAG, list(operators)),
        )
        sizes |= {row[0]: operators[row[1]] for row in rows}
    return {layer_id: size for layer_id, size in sizes.items() if size}


def _versions(sandbox: Sandbox | None) -> dict[str, Snapshot]:
    return {each.id: each for each in sandbox.snapshots if each.template} if sandbox else {}
