"""Opens entries, and stores the workers' reports in them."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import calls, command_reports
from sandlot_shared.protocol.command_reports import CommandReport
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import data_keys
from sandlot_shared.store.database import Store
from sandlot_shared.store.pool import Connection
from sandlot_shared.store.state.record import entries
from sandlot_shared.store.statements import Statement

# A guest's clock is its own to set, and a list's cursor takes no earlier time.
_EARLIEST = datetime(2000, 1, 1, tzinfo=UTC)
# This bounds a heartbeat's reply. The worker hears of the others once these are closed.
_MAX_OPEN_IDS = 10_000


async def opening(
    store: Store, region_key: bytes, sandbox: Sandbox, start: calls.StartCommand
) -> Statement:
    """The statement that opens the command's entry, to go with its claim. A retry opens none."""
    data_key = await data_keys.ensure(store, region_key, sandbox.tenant_id)
    facts = entries.Cipher(data_key, sandbox.id, start.id).seal(entries.of_start(start))
    insert = """
        INSERT INTO command_records (sandbox_id, id, tenant_id, facts) SELECT $1, $2, $3, $4
        WHERE NOT EXISTS (SELECT FROM commands WHERE sandbox_id = $1 AND id = $2)
        ON CONFLICT DO NOTHING
    """
    return Statement(insert, (sandbox.id, start.id, sandbox.tenant_id, facts))


async def store_reports(
    store: Store, region_key: bytes, worker_id: str, sealed: Sequence[bytes]
) -> Counter[str]:
    """Returns how many bytes each tenant's entries take. It is safe to repeat.

    A worker can speak only of sandboxes that were last placed on it.
    """
    worker_key = keys.worker_key(region_key, worker_id)
    reports = [command_reports.unseal(worker_key, each) for each in sealed]
    placed = await store.pool.fetch(
        "SELECT id, tenant_id FROM sandboxes WHERE id = ANY($1) AND document->>'worker_id' = $2",
        [each.sandbox_id for each in reports],
        worker_id,
    )
    tenant_of = {row["id"]: row["tenant_id"] for row in placed}
    key_of = {
        each: await data_keys.ensure(store, region_key, each) for each in {*tenant_of.values()}
    }
    sizes = Counter[str]()
    async with store.pool.acquire() as connection, connection.transaction():
        # Every writer locks the rows in this order.
        for report in sorted(reports, key=lambda e: (e.sandbox_id, e.command_id, e.watch)):
            if tenant_id := tenant_of.get(report.sandbox_id):
                sizes[tenant_id] += await _store(connection, tenant_id, key_of[tenant_id], report)
    return sizes


async def _store(
    connection: Connection, tenant_id: str, data_key: bytes, report: CommandReport
) -> int:
    entry_id = report.sandbox_id, report.command_id
    cipher = entries.Cipher(data_key, *entry_id)
    if report.may_be_inherited and report.status:
        started_at = datetime.fromtimestamp(report.status.started_ns / 1e9, UTC)
        await connection.execute(
            """
            INSERT INTO command_records (sandbox_id, id, tenant_id, facts, created_at)
            VALUES ($1, $2, $3, $4, least($5, now())) ON CONFLICT DO NOTHING
            """,
            *(*entry_id, tenant_id, cipher.seal(entries.of_inherited(report.status))),
            max(started_at, _EARLIEST),
        )
    where = "WHERE sandbox_id = $1 AND id = $2"
    select = f"SELECT is_open, size_bytes, facts, output FROM command_records {where} FOR UPDATE"
    if (row := await connection.fetchrow(select, *entry_id)) is None:
        return 0
    facts, size_bytes = cipher.facts(row["facts"]), int(row["size_bytes"])
    if not row["is_open"] or report.watch < facts.watch:
        return size_bytes
    before, output = msgspec.msgpack.encode(facts), cipher.output(row["output"])
    entries.apply(report, facts, output)
    is_open = not (report.end or report.is_forgotten)
    if is_open and msgspec.msgpack.encode(facts) == before:
        return size_bytes
    update = f"""
        UPDATE command_records SET facts = $3, output = $4, is_open = $5, changed_at = now()
        {where} RETURNING size_bytes
    """
    sealed = cipher.seal(facts), cipher.seal(output)
    return int(await connection.fetchval(update, *entry_id, *sealed, is_open))


async def open_on_worker(store: Store, worker_id: str) -> dict[str, list[str]]:
    """The open entries of the worker's sandboxes, but for commands that may be on their way.

    A guest that does not know one of these has therefore forgotten it.
    """
    rows = await store.pool.fetch(
        f"""
        SELECT sandbox_id, array_agg(id) FROM (
            SELECT entry.sandbox_id, entry.id FROM command_records AS entry
            JOIN sandboxes ON sandboxes.id = entry.sandbox_id
            LEFT JOIN commands ON (commands.sandbox_id, commands.id) = (entry.sandbox_id, entry.id)
            WHERE is_open AND reserved_on = $1 AND is_started IS NOT FALSE LIMIT {_MAX_OPEN_IDS}
        ) AS open GROUP BY sandbox_id
        """,
        worker_id,
    )
    return {row[0]: row[1] for row in rows}
