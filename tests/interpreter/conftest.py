import pytest

from sandlot import Sandbox
from tests.cli.conftest import cli as cli
from tests.stack_fixtures import running_stack


@pytest.fixture(scope="package")
def stack(servers):
    with running_stack(servers, built_ins=["science"]) as started:
        yield started


@pytest.fixture(scope="package")
def box(stack):
    options = {"env": {"OF_SANDBOX": "yes"}, "metadata": {"mcp": "default"}, "record": True}
    with stack.client() as client, Sandbox.create("science", client=client, **options) as box:
        yield box
