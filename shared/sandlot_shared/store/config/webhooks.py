"""Tenants' webhooks and the log of their deliveries. Each webhook is a cursor in the history.

Regions share a webhook's settings. Each has a cursor of its own, and delivers its own events.
"""

from datetime import timedelta
from typing import NamedTuple

import asyncpg
import msgspec

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter, Place, cursor_at
from sandlot_shared.protocol.webhooks import new_secret, origin_of
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import sync_log
from sandlot_shared.store.database import Store
from sandlot_shared.store.log import audit, history
from sandlot_shared.store.statements import Statement, as_one

MAX_WEBHOOKS = 20
DELIVERIES_KEPT = 1000

_RESET = "failures = 0, due_at = now(), turn = webhooks.turn + 1"
# Another region's webhook can arrive a moment before its key.
_IS_ORPHAN = """
    EXISTS (SELECT FROM api_keys WHERE id = key_id)
    AND NOT EXISTS (SELECT FROM active_keys WHERE id = key_id)
"""
SHARED_COLUMNS = "url, filter, sealed, key_id, created_at, shared_at"
WRITE_SHARED = f"""
    INSERT INTO webhooks (tenant_id, name, {SHARED_COLUMNS}, position)
    SELECT given.tenant_id, given.name, url, filter, sealed, key_id, given.created_at, shared_at,
        greatest(expired_position, removed_position, (
            SELECT position FROM history
            WHERE tenant_id = given.tenant_id AND position IS NOT NULL AND at < shared_at
            ORDER BY position DESC LIMIT 1
        ))
    FROM entry, jsonb_populate_record(NULL::webhooks, value) AS given
    JOIN tenants ON tenants.id = given.tenant_id
    ON CONFLICT (tenant_id, name) DO UPDATE SET {_RESET}, ({SHARED_COLUMNS}) = (
        SELECT {SHARED_COLUMNS} FROM entry, jsonb_populate_record(NULL::webhooks, value)
    )
"""


class Claim(NamedTuple):
    """One scheduler's lease on delivering for a webhook. It lapses when `turn` changes."""

    id: int
    turn: int
    tenant_id: str
    url: str
    wanted: Filter
    secret: str
    place: Place
    failures: int
    name: str


async def put(
    store: Store,
    key: bytes,
    tenant_id: str,
    name: str,
    url: str,
    wanted: Filter,
    secret: str | None,
    actor: str | None = None,
) -> wire.WebhookInfo:
    """Creates or updates a webhook.

    A new one starts at the end of the history, and an existing one keeps its cursor. From now on
    it works only for as long as the key `actor` does.
    """
    sealed = keys.seal_env(
        key, sealing_context(tenant_id, name), {"secret": secret or new_secret()}
    )
    change = Statement(
        f"""
        INSERT INTO webhooks (tenant_id, name, url, filter, sealed, key_id, shared_at, position)
        SELECT $1, $2, $3, $4, $5, $8, now(), numbered_position FROM cell
        WHERE $7 > (SELECT count(*) FROM webhooks WHERE tenant_id = $1)
            OR EXISTS (SELECT FROM webhooks WHERE tenant_id = $1 AND name = $2)
        ON CONFLICT (tenant_id, name) DO UPDATE
        SET url = $3, filter = $4, sealed = CASE WHEN $6 THEN $5 ELSE webhooks.sealed END,
            key_id = $8, shared_at = coalesce(webhooks.shared_at, now()), {_RESET}
        RETURNING *
        """,
        (tenant_id, name, url, wanted, sealed, secret is not None, MAX_WEBHOOKS, actor),
    )
    event = events.WebhookSet(name, origin_of(url), wanted.types)
    text, values = audit.recorded(change, tenant_id, event, actor)
    async with store.pool.acquire() as connection, connection.transaction():
        if (row := await connection.fetchrow(text, *values)) is None:
            raise RequestError(Code.TOO_MANY, f"a tenant has at most {MAX_WEBHOOKS} webhooks")
        entry = sync_log.changed(tenant_id, "webhook", [name])
        await connection.execute(entry.text, *entry.values)
        if row["turn"] == 0:
            # A new webhook starts after the event of its own creation.
            await history.number_committed(store, tenant_id, connection)
            start = """
                UPDATE webhooks SET position = numbered_position FROM cell WHERE id = $1
                RETURNING webhooks.*
            """
            (row,) = await connection.fetch(start, row["id"])
    return msgspec.structs.replace(_info(store, row), secret=_secret(key, row))


async def describe_all(store: Store, tenant_id: str) -> list[wire.WebhookInfo]:
    query = "SELECT * FROM webhooks WHERE tenant_id = $1 ORDER BY name"
    return [_info(store, row) for row in await store.pool.fetch(query, tenant_id)]


async def describe(store: Store, tenant_id: str, name: str) -> wire.WebhookInfo:
    return _info(store, await _find(store, tenant_id, name))


async def erase(store: Store, tenant_id: str, name: str, actor: str | None = None) -> None:
    found = await _find(store, tenant_id, name)
    change = Statement("DELETE FROM webhooks WHERE id = $1 RETURNING id", (found["id"],))
    entry = sync_log.deleted(tenant_id, "webhook", [name])
    await sync_log.commit(store, change, entry, [tenant_id], events.WebhookDeleted(name), actor)


async def replay(
    store: Store,
    tenant_id: str,
    name: str,
    place: Place,
    idempotency_key: str | None,
    actor: str | None = None,
) -> wire.WebhookInfo:
    query = f"SELECT true FROM webhooks WHERE tenant_id = $1 AND name = $2 AND {_IS_ORPHAN}"
    if await store.pool.fetchval(query, tenant_id, name):
        why = f"the key that set the webhook {name} no longer works; set it again first"
        raise RequestError(Code.WRONG_STATE, why)
    change = Statement(
        f"""
        UPDATE webhooks SET position = $3, horizon = $4, replay_key = $5, {_RESET}
        WHERE tenant_id = $1 AND name = $2 AND (replay_key = $5) IS NOT TRUE RETURNING id
        """,
        (tenant_id, name, *place, idempotency_key),
    )
    await audit.commit(store, change, tenant_id, events.WebhookReplayed(name), actor)
    return await describe(store, tenant_id, name)


async def deliveries(
    store: Store, tenant_id: str, name: str, before: int | None, limit: int
) -> list[tuple[int, wire.Delivery]]:
    """The webhook's deliveries, newest first, each with its sequence number."""
    rows = await store.pool.fetch(
        """
        SELECT number, document FROM deliveries
        WHERE webhook_id = $1 AND (number >= $2) IS NOT TRUE ORDER BY number DESC LIMIT $3
        """,
        *((await _find(store, tenant_id, name))["id"], before, limit),
    )
    return [(row[0], msgspec.json.decode(row[1], type=wire.Delivery)) for row in rows]


async def subscribed_tenants(store: Store) -> set[str]:
    query = "SELECT DISTINCT tenant_id FROM webhooks WHERE due_at IS NOT NULL"
    return {row[0] for row in await store.pool.fetch(query)}


async def disable_orphans(store: Store) -> None:
    """Disables the webhooks whose key is revoked or expired, and ends the claims on them."""
    is_due = f"due_at IS NOT NULL AND {_IS_ORPHAN}"
    query = f"""
        SELECT id, tenant_id, name, region FROM webhooks
        LEFT JOIN (SELECT * FROM sync_log WHERE kind = 'webhook') AS entry USING (tenant_id, name)
        WHERE {is_due}
    """
    for row in await store.pool.fetch(query):
        change = Statement(
            f"""
            UPDATE webhooks SET due_at = NULL, turn = turn + 1 WHERE id = $1 AND {is_due}
            RETURNING id
            """,
            (row["id"],),
        )
        # Every region disables it, and only the one where it was set has the event.
        if row["region"] in (None, store.region):
            disabled = events.WebhookDisabled(row["name"], "key_inactive")
            change = audit.recorded(change, row["tenant_id"], disabled, None)
        await store.pool.execute(change.text, *change.values)


async def claim_due(store: Store, key: bytes, lasting: timedelta) -> list[Claim]:
    """Claims the webhooks that have events to deliver and are not claimed or backing off."""
    await disable_orphans(store)
    rows = await store.pool.fetch(
        """
        UPDATE webhooks SET due_at = now() + $1::interval, turn = turn + 1 WHERE id IN (
            SELECT id FROM webhooks WHERE due_at <= now() AND position < (
                SELECT position FROM history
                WHERE history.tenant_id = webhooks.tenant_id AND position IS NOT NULL
                ORDER BY position DESC LIMIT 1
            )
            FOR UPDATE SKIP LOCKED
        )
        RETURNING *
        """,
        lasting,
    )
    return [
        Claim(
            *(row["id"], row["turn"], row["tenant_id"], row["url"], _filter(row)),
            *(_secret(key, row), Place(row["position"], row["horizon"]), row["failures"]),
            row["name"],
        )
        for row in rows
    ]


async def advance(
    store: Store, claim: Claim, due_in: timedelta | None, delivery: wire.Delivery | None = None
) -> bool:
    """Saves the claim's cursor and failure count. Without `due_in`, the webhook is disabled.

    Returns False if the webhook has been changed or claimed again since, or its key has ended.
    """
    change = Statement(
        f"""
        UPDATE webhooks
        SET position = $3, horizon = $4, failures = $5, due_at = now() + $6::interval
        WHERE id = $1 AND turn = $2 AND NOT ({_IS_ORPHAN}) RETURNING true
        """,
        (claim.id, claim.turn, *claim.place, claim.failures, due_in),
    )
    if due_in is None:
        disabled = events.WebhookDisabled(claim.name, "deliveries_failed")
        change = audit.recorded(change, claim.tenant_id, disabled, None)
    logged = Statement(
        """
        INSERT INTO deliveries (webhook_id, document)
        SELECT id, $2 FROM webhooks WHERE id = $1 AND $2::jsonb IS NOT NULL
        """,
        (claim.id, delivery),
    )
    text, values = as_one([change, logged])
    return bool(await store.pool.fetchval(text, *values))


async def prune_deliveries(store: Store) -> None:
    await store.pool.execute(
        """
        DELETE FROM deliveries USING webhooks, LATERAL (
            SELECT number AS newest_old FROM deliveries WHERE webhook_id = webhooks.id
            ORDER BY number DESC OFFSET $1 LIMIT 1
        ) AS edge
        WHERE webhook_id = webhooks.id AND number <= newest_old
        """,
        DELIVERIES_KEPT,
    )


def sealing_context(tenant_id: str, name: str) -> str:
    """The associated data that binds a sealed secret to its row."""
    return f"webhook:{tenant_id}:{name}"


async def _find(store: Store, tenant_id: str, name: str) -> asyncpg.Record:
    query = "SELECT * FROM webhooks WHERE tenant_id = $1 AND name = $2"
    if (row := await store.pool.fetchrow(query, tenant_id, name)) is None:
        raise RequestError(Code.NOT_FOUND, f"there is no webhook {name}")
    return row


def _secret(key: bytes, row: asyncpg.Record) -> str:
    return keys.open_env(key, sealing_context(row["tenant_id"], row["name"]), row["sealed"])[
        "secret"
    ]


def _filter(row: asyncpg.Record) -> Filter:
    return msgspec.json.decode(row["filter"], type=Filter)


def _info(store: Store, row: asyncpg.Record) -> wire.WebhookInfo:
    wanted = _filter(row)
    return wire.WebhookInfo(
        name=row["name"],
        url=row["url"],
        types=list(wanted.types),
        sandbox_id=wanted.sandbox_id,
        actor=wanted.actor,
        metadata=wanted.metadata,
        state="disabled" if row["due_at"] is None else "failing" if row["failures"] else "active",
        cursor=cursor_at(store.region, Place(row["position"], row["horizon"])),
        created_at=row["created_at"],
        key_id=row["key_id"],
    )


async def lag_by_state(store: Store) -> dict[str, float]:
    """The age of the oldest event that an `active`, and a `failing`, webhook has yet to pass."""
    rows = await store.pool.fetch(
        """
        SELECT CASE WHEN failures > 0 THEN 'failing' ELSE 'active' END,
            extract(epoch FROM now() - min(next.at))
        FROM webhooks, LATERAL (
            SELECT at FROM history
            WHERE history.tenant_id = webhooks.tenant_id AND position > webhooks.position
            ORDER BY position LIMIT 1
        ) AS next
        WHERE due_at IS NOT NULL GROUP BY 1
        """
    )
    return {"active": 0, "failing": 0} | {row[0]: max(float(row[1]), 0) for row in rows}
