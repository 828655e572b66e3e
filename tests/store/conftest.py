import pytest

from sandlot_shared.store import open_store, workers
from tests.store.samples import STATUS


@pytest.fixture
def database_url(servers):
    return servers.new_database()


@pytest.fixture
async def store(database_url):
    opened = await open_store(database_url, "local")
    await workers.note_heartbeat(opened, "w1", STATUS, live=True)
    yield opened
    await opened.close()
