from contextlib import asynccontextmanager

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.ids import Kind, new_id
from tests.guest.support import Guest


@asynccontextmanager
async def launched(host):
    machine = await host.launch(new_id(Kind.SANDBOX, "test"), Size())
    try:
        yield Guest(machine.agent)
    finally:
        await machine.destroy()


@pytest.fixture(scope="module")
async def guest(host):
    async with launched(host) as guest:
        yield guest


@pytest.fixture
async def own_guest(host):
    """For a test that leaves its guest unfit for the next."""
    async with launched(host) as guest:
        yield guest
