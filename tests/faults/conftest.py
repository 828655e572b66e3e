import pytest

from tests.api_fixtures import Api
from tests.faults.probes import SLOTS
from tests.stack_fixtures import running_stack


@pytest.fixture(scope="package")
def stack():
    """Small, and on private servers: these tests fill it and kill its parts."""
    with running_stack(worker_slots=SLOTS) as started:
        yield started


@pytest.fixture
def api(stack):
    with Api(stack) as client:
        yield client
