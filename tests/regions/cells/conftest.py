"""The regions eu and us without VMs, shared by this folder's tests.

Their workers and links run on the tests' event loop, so tests here are async, and call what blocks
through `asyncio.to_thread`. A test that leaves lasting harm starts `running_cells` of its own.
"""

import pytest

from tests.regions.cells.harness import SERVICES, running_cells


@pytest.fixture(scope="package")
async def shared_cells(servers):
    async with running_cells(servers, webhook_private_cidrs="127.0.0.0/8") as started:
        yield started


@pytest.fixture
async def cells(shared_cells):
    """After the test, cut links are healed and killed services started again."""
    yield shared_cells
    for cell in shared_cells:
        for service in SERVICES:
            print(f"--- {cell.name} {service}\n{cell.log(service)[-3000:]}")
    await shared_cells.heal()


@pytest.fixture
async def tenant(cells):
    """A new one, at home in eu. `tenant.eu` and `tenant.us` are HTTP clients with its key."""
    return await cells.new_tenant()
