"""Tenants' webhooks, each a cursor in the history, and the log of their deliveries."""

from datetime import timedelta
from typing import NamedTuple

import asyncpg
import msgspec

from sandlot_shared import keys, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store.database import Store
from sandlot_shared.subscriptions import Filter, Place, cursor_at
from sandlot_shared.webhooks import new_secret

MAX_WEBHOOKS = 20
DELIVERIES_KEPT = 1000

_AFRESH = "failures = 0, due_at = now(), turn = webhooks.turn + 1"


class Claim(NamedTuple):
    """One scheduler's right to deliver for a webhook."""

    id: int
    turn: int
    tenant_id: str
    url: str
    wanted: Filter
    secret: str
    place: Place
    failures: int


async def put(
    store: Store,
    key: bytes,
    tenant_id: str,
    name: str,
    url: str,
    wanted: Filter,
    secret: str | None,
) -> wire.WebhookInfo:
    """A new one starts at the end of the history. One that exists keeps its place."""
    sealed = keys.seal_env(key, holder(tenant_id, name), {"secret": secret or new_secret()})
    row = await store.pool.fetchrow(
        f"""
        INSERT INTO webhooks (tenant_id, name, url, filter, sealed, position)
        SELECT $1, $2, $3, $4, $5, numbered_position FROM cell
        WHERE $7 > (SELECT count(*) FROM webhooks WHERE tenant_id = $1 AND name <> $2)
        ON CONFLICT (tenant_id, name) DO UPDATE
        SET url = $3, filter = $4, sealed = CASE WHEN $6 THEN $5 ELSE webhooks.sealed END, {_AFRESH}
        RETURNING *
        """,
        *(tenant_id, name, url, wanted, sealed, secret is not None, MAX_WEBHOOKS),
    )
    if row is None:
        raise Refusal(Code.TOO_MANY, f"a tenant has at most {MAX_WEBHOOKS} webhooks")
    return msgspec.structs.replace(_info(store, row), secret=_secret(key, row))


async def describe_all(store: Store, tenant_id: str) -> list[wire.WebhookInfo]:
    query = "SELECT * FROM webhooks WHERE tenant_id = $1 ORDER BY name"
    return [_info(store, row) for row in await store.pool.fetch(query, tenant_id)]


async def describe(store: Store, tenant_id: str, name: str) -> wire.WebhookInfo:
    return _info(store, await _find(store, tenant_id, name))


async def erase(store: Store, tenant_id: str, name: str) -> None:
    found = await _find(store, tenant_id, name)
    await store.pool.execute("DELETE FROM webhooks WHERE id = $1", found["id"])


async def replay(
    store: Store, tenant_id: str, name: str, place: Place, idempotency_key: str | None
) -> wire.WebhookInfo:
    await store.pool.execute(
        f"""
        UPDATE webhooks SET position = $3, horizon = $4, replay_key = $5, {_AFRESH}
        WHERE tenant_id = $1 AND name = $2 AND (replay_key = $5) IS NOT TRUE
        """,
        *(tenant_id, name, *place, idempotency_key),
    )
    return await describe(store, tenant_id, name)


async def deliveries(
    store: Store, tenant_id: str, name: str, before: int | None, limit: int
) -> list[tuple[int, wire.Delivery]]:
    """Newest first, each with its number."""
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


async def claim_due(store: Store, key: bytes, lasting: timedelta) -> list[Claim]:
    """Those that have events ahead, and that neither wait for a retry nor are claimed."""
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
        )
        for row in rows
    ]


async def advance(
    store: Store, claim: Claim, due_in: timedelta | None, delivery: wire.Delivery | None = None
) -> bool:
    """Stores the claim's place and failures. False if the webhook has changed or passed on."""
    still_ours = await store.pool.fetchval(
        """
        WITH logged AS (
            INSERT INTO deliveries (webhook_id, document)
            SELECT id, $7 FROM webhooks WHERE id = $1 AND $7::jsonb IS NOT NULL
        )
        UPDATE webhooks
        SET position = $3, horizon = $4, failures = $5, due_at = now() + $6::interval
        WHERE id = $1 AND turn = $2 RETURNING true
        """,
        *(claim.id, claim.turn, *claim.place, claim.failures, due_in, delivery),
    )
    return bool(still_ours)


async def forget_old_deliveries(store: Store) -> None:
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


def holder(tenant_id: str, name: str) -> str:
    return f"webhook:{tenant_id}:{name}"


async def _find(store: Store, tenant_id: str, name: str) -> asyncpg.Record:
    query = "SELECT * FROM webhooks WHERE tenant_id = $1 AND name = $2"
    if (row := await store.pool.fetchrow(query, tenant_id, name)) is None:
        raise Refusal(Code.NOT_FOUND, f"there is no webhook {name}")
    return row


def _secret(key: bytes, row: asyncpg.Record) -> str:
    return keys.open_env(key, holder(row["tenant_id"], row["name"]), row["sealed"])["secret"]


def _filter(row: asyncpg.Record) -> Filter:
    return msgspec.json.decode(row["filter"], type=Filter)


def _info(store: Store, row: asyncpg.Record) -> wire.WebhookInfo:
    wanted = _filter(row)
    return wire.WebhookInfo(
        name=row["name"],
        url=row["url"],
        types=list(wanted.types),
        sandbox_id=wanted.sandbox_id,
        metadata=wanted.metadata,
        state="disabled" if row["due_at"] is None else "failing" if row["failures"] else "active",
        cursor=cursor_at(store.region, Place(row["position"], row["horizon"])),
        created_at=row["created_at"],
    )
