"""Reads a sandbox's record."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import asyncpg

from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import data_keys
from sandlot_shared.store.database import Store
from sandlot_shared.store.paging import Batch, Conditions, batch_of
from sandlot_shared.store.state.record import entries

# Twice the number of commands that a sandbox can run at once.
_MAX_OPEN_IDS = 256
_WITH_CLAIMS = """(
    SELECT entry.*, outcome, exit_code, ended_at FROM command_records AS entry
    LEFT JOIN commands USING (sandbox_id, id)
) AS entries"""


@dataclass(frozen=True, kw_only=True)
class Query:
    limit: int = 1000
    after: tuple[datetime, str] | None = None
    """The start and the id of the previous page's last."""
    oldest_first: bool = True
    ids: Sequence[str] | None = None
    since: datetime | None = None
    output: wire.OutputFormat = "text"


async def open_ids(store: Store, sandbox_id: str, among: Sequence[str] | None) -> list[str]:
    """The newest entries to which a worker may have something to add."""
    rows = await store.pool.fetch(
        f"""
        SELECT id FROM {_WITH_CLAIMS}
        WHERE sandbox_id = $1 AND is_open AND (id = ANY($2)) IS NOT FALSE
            AND (ended_at < now() - interval '1 minute') IS NOT TRUE
        ORDER BY created_at DESC LIMIT {_MAX_OPEN_IDS}
        """,
        *(sandbox_id, among),
    )
    return [row[0] for row in rows]


async def dropped(store: Store, sandbox_id: str) -> int:
    query = "SELECT count FROM dropped_commands WHERE sandbox_id = $1"
    return int(await store.pool.fetchval(query, sandbox_id) or 0)


async def search(
    store: Store, region_key: bytes, sandbox: Sandbox, query: Query
) -> Batch[wire.CommandInfo]:
    where = Conditions()
    where.add("sandbox_id = {}", sandbox.id)
    where.add("id = ANY({})", query.ids)
    where.add("(is_open OR changed_at >= {})", query.since)
    clause = where.page(query.after, query.limit + 1, query.oldest_first)
    order = "created_at, id" if query.oldest_first else "created_at DESC, id DESC"
    output = "NULL::bytea" if query.output == "none" else "output"
    # PostgreSQL knows a value's length without reading it, so it reads only those that fit.
    rows = await store.pool.fetch(
        f"""
        SELECT id, created_at, changed_at, is_open, outcome, exit_code, fits,
            CASE WHEN fits THEN facts END AS facts, CASE WHEN fits THEN {output} END AS output
        FROM (
            SELECT *, sum(octet_length(facts) + coalesce(octet_length({output}), 0))
                OVER (ORDER BY {order}) <= {wire.MAX_PAGE_BYTES} AS fits
            FROM (SELECT * FROM {_WITH_CLAIMS} WHERE {clause}) AS page
        ) AS sized ORDER BY {order}
        """,
        *where.values,
    )
    data_key = await data_keys.ensure(store, region_key, sandbox.tenant_id)
    return batch_of(rows, query.limit, lambda row: _info(data_key, sandbox, row, query.output))


def _info(
    data_key: bytes, sandbox: Sandbox, row: asyncpg.Record, form: wire.OutputFormat
) -> wire.CommandInfo:
    cipher = entries.Cipher(data_key, sandbox.id, row["id"])
    facts, output = cipher.facts(row["facts"]), cipher.output(row["output"])
    outcome, exit_code = facts.outcome, facts.exit_code
    if outcome is None:
        # No worker has seen its last output, but the history may know how it ended.
        is_lost = not row["is_open"] or sandbox.state in ("failed", "deleted")
        outcome = row["outcome"] or ("sandbox_lost" if is_lost else None)
        exit_code = row["exit_code"]
    duration_s = None
    if facts.ended_at:
        duration = facts.ended_at - (facts.started_at or row["created_at"])
        duration_s = max(round(duration.total_seconds(), 3), 0.0)
    stdout, stderr = (facts.streams.get(name, entries.Stream()) for name in ("stdout", "stderr"))
    return wire.CommandInfo(
        id=row["id"],
        pid=facts.pid,
        user=facts.user,
        argv=facts.argv,
        pty=facts.pty,
        started_at=row["created_at"],
        outcome=outcome,
        exit_code=exit_code,
        kind=facts.kind,
        session=facts.session,
        service=facts.service,
        line=facts.line,
        line_truncated=facts.line_truncated,
        cwd=facts.cwd,
        changed_at=row["changed_at"],
        duration_s=duration_s,
        stdout=_shown(output.get("stdout", b""), form),
        stderr=_shown(output.get("stderr", b""), form),
        stdout_bytes=stdout.size_bytes,
        stderr_bytes=stderr.size_bytes,
        truncated=any(each.kept_bytes < each.size_bytes for each in (stdout, stderr)),
        incomplete=outcome is not None and facts.outcome is None,
    )


def _shown(data: bytes, form: wire.OutputFormat) -> str | None:
    if form == "none":
        return None
    return base64.b64encode(data).decode() if form == "base64" else data.decode(errors="replace")
