"""Fills a store with copies of two real histories, each copy under ids of its own."""

import asyncio
import time

import asyncpg

from bench.scale.control_plane import ControlPlane
from bench.scale.workers import WORKERS
from sandlot import Sandbox
from sandlot_shared.domain.sizes import Size

DELETED, LIVE = 95_000, 10_000

# Puts the n-th copy's ids, and its worker, into a row's text.
_RENAME = f"""
CREATE FUNCTION pg_temp.renamed(original text, ids text[], n int) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE id text;
BEGIN
    FOREACH id IN ARRAY ids LOOP
        original := replace(
            original, substr(id, 3, 16), left(translate(md5(id || n), '0189', 'wxyz'), 16)
        );
    END LOOP;
    RETURN regexp_replace(original, 'simulated-[0-9]+', 'simulated-' || n % {WORKERS}, 'g');
END $$
"""
_COPY = """
INSERT INTO {table} OVERRIDING SYSTEM VALUE
SELECT copy.* FROM generate_series(1, $3::int) AS n,
    (SELECT to_jsonb(t)::text AS original FROM {table} AS t WHERE {whose} = $1) AS model,
    jsonb_populate_record(NULL::{table}, pg_temp.renamed(original, $2, n)::jsonb || {more}) AS copy
"""
_NUMBERED = """jsonb_build_object('insertion', nextval('events_insertion_seq'),
    'position', 1000000 + currval('events_insertion_seq'))"""
_UPDATE_TOTALS = f"""
UPDATE cell SET (numbered_position, published_position) =
    (SELECT max(position), max(position) FROM events);
DELETE FROM capacity;
INSERT INTO capacity (holder, slots_used, memory_used_mib, disk_used_mib)
    SELECT holder, count(*), {Size().memory_mib} * count(*), {Size().disk_mib} * count(*)
    FROM sandboxes, unnest(ARRAY['worker ' || reserved_on, 'tenant ' || tenant_id]) AS holder
    WHERE reserved_on IS NOT NULL GROUP BY holder
"""


def make_models(plane: ControlPlane) -> dict[str, int]:
    """Makes a deleted and a running sandbox. Returns their ids, and how many copies each gets."""
    with Sandbox.create(client=plane.client) as deleted:
        live = Sandbox.create(client=plane.client)
    time.sleep(1)  # Until the relay has numbered their events.
    return {deleted.id: DELETED, live.id: LIVE}


def copy_models(plane: ControlPlane, models: dict[str, int]) -> None:
    asyncio.run(_fill(plane.database_url, models))
    counts = (plane.value_of(f"SELECT count(*) FROM {table}") for table in ("sandboxes", "events"))
    print("The full store has {} sandboxes and {} events.".format(*counts))


async def _fill(database_url: str, models: dict[str, int]) -> None:
    connection = await asyncpg.connect(database_url)
    try:
        await connection.execute(_RENAME)
        for sandbox_id, count in models.items():
            query = "SELECT array_agg(DISTINCT operation_id) FROM events WHERE stream_id = $1"
            ids = [sandbox_id, *await connection.fetchval(query, sandbox_id)]
            for table, whose, more in (
                ("events", "stream_id", _NUMBERED),
                ("sandboxes", "id", "'{}'::jsonb"),
                ("operations", "document->>'sandbox_id'", "'{}'::jsonb"),
            ):
                copy = _COPY.format(table=table, whose=whose, more=more)
                await connection.execute(copy, sandbox_id, ids, count)
        await connection.execute(_UPDATE_TOTALS)
        await connection.execute("VACUUM ANALYZE")
    finally:
        await connection.close()
