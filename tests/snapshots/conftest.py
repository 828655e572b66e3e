import tempfile
from pathlib import Path

import pytest

from tests.api_fixtures import Api
from tests.stack_fixtures import running_stack


@pytest.fixture(scope="package")
def crash_points():
    """Open to all: the scheduler has a uid of its own."""
    with tempfile.TemporaryDirectory(prefix="sandlot-crash-points-") as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


@pytest.fixture(scope="package")
def stack(servers, crash_points):
    with running_stack(servers, collect_after_s=0, crash_points_dir=crash_points) as started:
        yield started


@pytest.fixture
def api(stack):
    with Api(stack) as client:
        yield client
        for snapshot in client.get("/v1/snapshots").json()["items"]:
            client.delete(f"/v1/snapshots/{snapshot['id']}")
