"""A stack in a namespace with no route out, since webhooks and a browser could reach for one."""

import uuid
from types import SimpleNamespace

import pytest

from sandlot import Client, Sandbox
from tests.api_fixtures import Api
from tests.cli.conftest import Cli
from tests.egress.internet import no_route_out
from tests.stack_fixtures import running_stack

OPENED = "127.0.0.2"
METRICS = "127.0.0.1:9464"


@pytest.fixture(scope="package")
def stack():
    settings = {"webhook_private_cidrs": OPENED, "metrics_listen": METRICS}
    with no_route_out(), running_stack(pool=1, **settings) as started:
        yield started


@pytest.fixture
def tenant(stack):
    """A new one, so that its history is this test's alone."""
    name = uuid.uuid4().hex
    return SimpleNamespace(name=name, url=stack.url, api_key=stack.new_tenant(name))


@pytest.fixture
def client(tenant):
    with Client(tenant.url, tenant.api_key) as client:
        yield client
        for info in client.sandboxes():
            Sandbox.get(info.id, client=client).delete()


@pytest.fixture
def api(tenant):
    with Api(tenant) as api:
        yield api


@pytest.fixture
def cli(tenant, tmp_path):
    return Cli({"SANDLOT_URL": tenant.url, "SANDLOT_API_KEY": tenant.api_key}, tmp_path)
