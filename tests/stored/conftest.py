import shutil
from importlib import resources

import asyncpg
import msgspec
import pytest

from sandlot_shared.store import open_store
from tests.stored.reading import FIXTURES, REGION, rows_of


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path):
    """A copy, since the code that reads a data folder may also write to it."""
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
async def store(servers, stored):
    """The database as its release left it, then opened, and so migrated, by this one."""
    opened = await open_store(await restored(servers, stored), REGION)
    yield opened
    await opened.close()


async def restored(servers, stored):
    """The URL of a database that holds the fixture's rows, and is not yet migrated."""
    url = servers.new_database()
    connection = await asyncpg.connect(url)
    try:
        await _restore(connection, stored)
    finally:
        await connection.close()
    return url


async def _restore(connection, stored):
    scripts = resources.files("sandlot_shared.store.log") / "migrations"
    await connection.execute(
        "CREATE TABLE migrations (name text PRIMARY KEY, sha256 text NOT NULL)"
    )
    for row in rows_of(stored, "migrations"):
        await connection.execute((scripts / row["name"]).read_text())
    tables = [path.stem for path in (stored / "database").iterdir()]
    # Other tables refer to these.
    first = [each for each in ("tenants", "webhooks", "idempotency_keys") if each in tables]
    for table in dict.fromkeys(first + tables):
        columns = await connection.fetchval(
            """
            SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
            WHERE attrelid = $1::text::regclass AND attnum > 0
                AND NOT attisdropped AND attgenerated = ''
            """,
            table,
        )
        await connection.execute(
            f"""
            INSERT INTO {table} ({columns}) OVERRIDING SYSTEM VALUE
            SELECT {columns} FROM json_populate_recordset(NULL::{table}, $1)
            """,
            msgspec.json.encode(rows_of(stored, table)).decode(),
        )
    await connection.execute(
        """
        SELECT setval('events_insertion_seq', max(insertion))
        FROM (SELECT insertion FROM events UNION SELECT insertion FROM activity) AS used
        """
    )
    if "sync_log" in tables:
        await connection.execute("SELECT setval('sync_positions', max(position)) FROM sync_log")
