import pytest

from sandlot_shared.store import open_store
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS


@pytest.fixture
def database_url(servers):
    return servers.new_database()


@pytest.fixture
async def store(database_url):
    opened = await open_store(database_url, "local")
    # A first heartbeat would be an event, and these tests begin with an empty log.
    await opened.pool.execute(
        "INSERT INTO workers (id, status, live_until) VALUES ('w1', $1, now())", STATUS
    )
    await workers.record_heartbeat(opened, "w1", STATUS, live=True)
    yield opened
    await opened.close()
