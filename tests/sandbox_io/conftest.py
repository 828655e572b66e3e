import uuid

import pytest

from sandlot import Sandbox
from tests.cli.conftest import cli as cli
from tests.stack_fixtures import stack as stack


@pytest.fixture(scope="package")
def client(stack):
    with stack.client() as client:
        yield client


@pytest.fixture(scope="package")
def box(client):
    with Sandbox.create(client=client) as box:
        yield box


@pytest.fixture
def own_box(client):
    with Sandbox.create(client=client) as box:
        yield box


@pytest.fixture
def folder(box):
    return box.files.mkdir(uuid.uuid4().hex).path
