"""The plain state that goes with a sandbox to another region.

Links, idempotency keys and the record go only with a move. A replica could not know that a link
was revoked just before its region was lost.
"""

from collections.abc import Mapping
from datetime import datetime

import msgspec
from msgspec import Struct

from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import data_keys, secrets
from sandlot_shared.store.database import Store
from sandlot_shared.store.log.history import WHOLE_HISTORY
from sandlot_shared.store.state.record import entries
from sandlot_shared.store.statements import Statement

_ENTRIES_AT_ONCE = 32
_IS_AWAY = """
    NOT EXISTS (SELECT FROM sandboxes WHERE id = $1 AND document->>'departure' IS NULL)
"""


class Belongings(Struct, frozen=True):
    """Each of the first three is a JSON list of its table's rows."""

    links: bytes
    token_holders: bytes
    idempotency_keys: bytes
    dropped_commands: int


class Entry(Struct, frozen=True):
    """An entry of the record, in clear, since regions share no data keys."""

    id: str
    created_at: datetime
    changed_at: datetime
    is_open: bool
    facts: entries.Facts
    output: entries.Output | None


async def export(store: Store, sandbox: Sandbox) -> Belongings:
    """A create's key stays, since a retry of the create goes to the region that it went to."""
    (row,) = await store.pool.fetch(
        """
        SELECT (SELECT coalesce(jsonb_agg(e), '[]') FROM active_links AS e WHERE sandbox_id = $1),
            (SELECT coalesce(jsonb_agg(e), '[]') FROM token_holders AS e WHERE sandbox_id = $1),
            (
                SELECT coalesce(jsonb_agg(e), '[]') FROM idempotency_keys AS e
                WHERE tenant_id = $2 AND operation_id IN (
                    SELECT id FROM operations
                    WHERE document->>'target_id' = $1 AND document->>'kind' <> 'create'
                    UNION ALL SELECT operation_id FROM imported_events WHERE stream_id = $1
                )
            ),
            coalesce((SELECT count FROM dropped_commands WHERE sandbox_id = $1), 0)
        """,
        *(sandbox.id, sandbox.tenant_id),
    )
    return Belongings(*row)


def adopt(sandbox_id: str, belongings: Belongings) -> list[Statement]:
    """To go alongside the arrival. Fingerprints differ by region, so a key matches any request."""
    links, holders = msgspec.Raw(belongings.links), msgspec.Raw(belongings.token_holders)
    has_key = "WHERE key_id IN (SELECT id FROM api_keys) ON CONFLICT DO NOTHING"
    revoked = """
        DELETE FROM links WHERE sandbox_id = $1
            AND id NOT IN (SELECT id FROM jsonb_populate_recordset(NULL::links, $2))
    """
    claims = """
        INSERT INTO idempotency_keys (tenant_id, key, operation_id, created_at)
        SELECT tenant_id, key, operation_id, created_at
        FROM jsonb_populate_recordset(NULL::idempotency_keys, $1) ON CONFLICT DO NOTHING
    """
    dropped = """
        INSERT INTO dropped_commands SELECT $1, $2::bigint WHERE $2 > 0
        ON CONFLICT (sandbox_id) DO UPDATE SET count = excluded.count
    """
    insert = "INSERT INTO {0} SELECT * FROM jsonb_populate_recordset(NULL::{0}, $1) " + has_key
    return [
        Statement(revoked, (sandbox_id, links)),
        Statement(insert.format("links"), (links,)),
        Statement(insert.format("token_holders"), (holders,)),
        Statement(claims, (msgspec.Raw(belongings.idempotency_keys),)),
        Statement(dropped, (sandbox_id, belongings.dropped_commands)),
    ]


def claim_commands(sandbox_id: str) -> Statement:
    """To go alongside the arrival: no command that its history has started can run again."""
    return Statement(
        f"""
        INSERT INTO commands (
            sandbox_id, id, program, version, is_started, outcome, exit_code, created_at, ended_at,
            actor
        )
        SELECT $1, data->>'command_id', coalesce(max(data->>'program'), ''),
            (SELECT coalesce(max(version), 0) FROM events WHERE stream_id = $1), true,
            max(data->>'outcome'), max((data->>'exit_code')::integer), min(at),
            max(at) FILTER (WHERE type = 'command.exited'), max(actor)
        FROM {WHOLE_HISTORY}
        WHERE subject = $1 AND position > 0 AND type IN ('command.started', 'command.exited')
        GROUP BY 2
        ON CONFLICT (sandbox_id, id) DO UPDATE
        SET (fingerprint, version, is_started, outcome, exit_code, ended_at) = (
            NULL, excluded.version, true, excluded.outcome, excluded.exit_code, excluded.ended_at
        )
        """,
        (sandbox_id,),
    )


async def export_entries(
    store: Store, region_key: bytes, sandbox: Sandbox, after_id: str
) -> list[Entry]:
    rows = await store.pool.fetch(
        f"""
        SELECT id, created_at, changed_at, is_open, facts, output FROM command_records
        WHERE sandbox_id = $1 AND id > $2 ORDER BY id LIMIT {_ENTRIES_AT_ONCE}
        """,
        *(sandbox.id, after_id),
    )
    data_key, found = await data_keys.ensure(store, region_key, sandbox.tenant_id), []
    for entry_id, created_at, changed_at, is_open, facts, output in rows:
        cipher = entries.Cipher(data_key, sandbox.id, entry_id)
        clear = cipher.facts(facts), cipher.output(output) if output else None
        found.append(Entry(entry_id, created_at, changed_at, is_open, *clear))
    return found


async def import_entries(
    store: Store, region_key: bytes, tenant_id: str, sandbox_id: str, page: list[Entry]
) -> None:
    """It does nothing once the sandbox has arrived, and its worker may have added to them."""
    data_key, rows = await data_keys.ensure(store, region_key, tenant_id), []
    for each in page:
        cipher = entries.Cipher(data_key, sandbox_id, each.id)
        sealed = cipher.seal(each.facts), None if each.output is None else cipher.seal(each.output)
        times = each.created_at, each.changed_at
        rows.append((sandbox_id, each.id, tenant_id, *times, each.is_open, *sealed))
    await store.pool.executemany(
        f"""
        INSERT INTO command_records
            (sandbox_id, id, tenant_id, created_at, changed_at, is_open, facts, output)
        SELECT $1, $2, $3, $4, $5, $6, $7, $8 WHERE {_IS_AWAY}
        ON CONFLICT (sandbox_id, id) DO UPDATE
        SET (changed_at, is_open, facts, output) = ($5, $6, $7, $8)
        """,
        rows,
    )


async def transient_secrets(store: Store, region_key: bytes, sandbox: Sandbox) -> dict[str, str]:
    """The values that a caller gave inside its policy. No other region has them."""
    named = [e.secret for e in sandbox.spec.network.inject if secrets.is_transient(e.secret)]
    return await secrets.values(store, region_key, sandbox.tenant_id, named) if named else {}


async def adopt_secrets(
    store: Store, region_key: bytes, tenant_id: str, values: Mapping[str, str]
) -> None:
    insert = """
        INSERT INTO secrets (tenant_id, name, sealed, transient) VALUES ($1, $2, $3, true)
        ON CONFLICT (tenant_id, name) DO UPDATE SET updated_at = now() WHERE secrets.transient
    """
    for name, value in values.items():
        sealed = keys.seal_env(region_key, secrets.sealing_context(tenant_id, name), {name: value})
        await store.pool.execute(insert, tenant_id, name, sealed)
