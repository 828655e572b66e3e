"""PostgreSQL keeps its connections open, and answers nothing."""

import asyncio
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from sandlot_cli.stack.up import postgres
from sandlot_shared.store import connect
from tests.api_fixtures import refused
from tests.chaos.hosts import frozen
from tests.limits.conftest import lone_api
from tests.prebuilt import copy_empty_cluster
from tests.vm_fixtures import eventually


@pytest.fixture(scope="module")
def server():
    folder = Path(tempfile.mkdtemp(prefix="sandlot-frozen-", dir="/tmp"))
    folder.chmod(0o711)
    program = postgres.prepare(copy_empty_cluster(folder / "postgres"), folder / "socket")
    child = program.start(subprocess.DEVNULL)
    yield child.pid, postgres.database_url(folder / "socket")
    child.send_signal(program.stop_signal)
    child.wait(120)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
async def api(servers, server, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # So an answer cannot come from a statement's own timeout.
        patch.setattr(connect, "_QUERY_TIMEOUT_S", 3600)
        folder = tmp_path_factory.mktemp("api")
        async with lone_api(servers, folder, database_url=server[1]) as started:
            yield started


@contextmanager
def frozen_whole(pid):
    with frozen([pid]):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        with frozen(list(map(int, children)), may_be_gone=True):
            yield


async def test_every_call_is_answered_and_the_api_recovers(api, server):
    operation = await api.create()
    waiting = asyncio.create_task(api.http.get(f"/v1/operations/{operation['id']}?wait=5"))
    await eventually(lambda: operation["id"] in api.backend.event_waiters._watchers)
    pool = api.backend.store.pool
    await eventually(lambda: not pool._uses)

    async def in_a_transaction():
        async with pool.acquire() as connection, connection.transaction():
            await connection.execute("SELECT pg_sleep(3600)")

    transaction = asyncio.create_task(in_a_transaction())
    await asyncio.sleep(0.2)
    with frozen_whole(server[0]):
        # More than the pool has connections.
        calls = [api.http.get("/v1/sandboxes") for _ in range(20)]
        for answer in await asyncio.gather(api.http.post("/v1/sandboxes?wait=5"), *calls):
            refused(answer, 503, "unavailable")
        assert (await waiting).json()["state"] == "queued"
        with pytest.raises(ConnectionError, match="answered nothing"):
            await transaction
        assert (await api.http.get("/v2/sandboxes")).status_code == 503
    await api.create(env={"A": "b"})
    answers = await asyncio.gather(*(api.http.get("/v1/sandboxes") for _ in range(20)))
    assert {len(each.json()["items"]) for each in answers} == {2}


async def test_a_slow_statement_is_no_silence(api):
    """Not even if such statements have every connection of the pool."""
    slow = [api.backend.store.pool.fetchval("SELECT 1 FROM pg_sleep(5)") for _ in range(11)]
    assert await asyncio.gather(*slow) == [1] * 11


async def test_a_wait_ends_when_only_writes_hang(api):
    async with api.backend.store.pool.acquire() as connection, connection.transaction():
        await connection.execute("LOCK events IN EXCLUSIVE MODE")
        refused(await api.http.post("/v1/sandboxes?wait=0.1"), 503, "unavailable")
    await api.create()
