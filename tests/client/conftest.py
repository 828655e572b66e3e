import asyncio
import uuid
from types import SimpleNamespace

import pytest

import sandlot
from tests.client.faulty_link import FaultyLink
from tests.client.flavors import Awaited
from tests.stack_fixtures import stack as stack


@pytest.fixture(params=["blocking", "asyncio"])
def sdk(request):
    if request.param == "blocking":
        yield SimpleNamespace(Sandbox=sandlot.Sandbox, Client=sandlot.Client)
        return
    loop = asyncio.new_event_loop()
    yield SimpleNamespace(
        Sandbox=Awaited(loop, sandlot.AsyncSandbox), Client=Awaited(loop, sandlot.AsyncClient)
    )
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


@pytest.fixture
def link(stack):
    link = FaultyLink(stack.url)
    yield link
    link.close()


@pytest.fixture
def client(sdk, stack, link):
    with sdk.Client(link.url, stack.api_key) as client:
        yield client


@pytest.fixture(scope="module")
def direct(stack):
    """A client that bypasses the faulty link, to set things up and to see what really happened."""
    with sandlot.Client(stack.url, stack.api_key) as client:
        yield client


@pytest.fixture(scope="module")
def shared_id(direct):
    with sandlot.Sandbox.create(client=direct) as box:
        yield box.id


@pytest.fixture
def box(sdk, client, link, shared_id):
    box = sdk.Sandbox.get(shared_id, client=client)
    link.requests.clear()
    return box


@pytest.fixture
def label(direct):
    """Metadata that no other test uses. Whatever carries it is deleted afterwards."""
    label = {"test": uuid.uuid4().hex}
    yield label
    direct.delete_sandboxes(metadata=label)


@pytest.fixture
def path():
    return f"/tmp/{uuid.uuid4().hex}"
