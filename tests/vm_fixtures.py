"""Real VMs for tests: one host for the whole run, and helpers to talk to its guests."""

import asyncio
import shutil
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.release import release_host
from sandlot_worker.microvm.vm_host import VmHost


@contextmanager
def temporary_host_settings(volume_gib=32):
    """The VMM and its accelerator are those that the SANDLOT_* variables choose."""
    # Longer than a Unix socket's address, as a user's data folder may be.
    data_dir = tempfile.mkdtemp(prefix="sandlot-host-" + "long-" * 20)
    settings = replace(load(HostSettings), data_dir=data_dir, volume_gib=volume_gib)
    try:
        yield settings
    finally:
        release_host(settings)
        shutil.rmtree(data_dir)


@asynccontextmanager
async def opened(settings):
    host = await VmHost.open(settings)
    try:
        yield host
    finally:
        await host.close()


@pytest.fixture(scope="session")
def host_settings():
    with temporary_host_settings() as settings:
        yield settings


@pytest.fixture(scope="session")
async def host(host_settings):
    """Has a base snapshot of the default size, and no warm pool."""
    async with opened(host_settings) as host:
        await host.prepare_base(Size())
        yield host


@pytest.fixture
async def launch(host):
    """Launches machines that are destroyed after the test."""
    machines = []

    async def launch_one(size=None, sandbox_id=None):
        machine = await host.launch(sandbox_id or new_sandbox_id(), size or Size())
        machines.append(machine)
        return machine

    yield launch_one
    await asyncio.gather(*(machine.destroy() for machine in machines))


def new_sandbox_id():
    return new_id(Kind.SANDBOX, "local")


@dataclass
class Ran:
    exit_code: int
    output: str


async def run_in(agent, shell, user=None, stdin=None):
    start = calls.StartCommand(
        id=new_id(Kind.COMMAND, "local"),
        fingerprint="",
        shell=shell,
        user=user,
        stdin=stdin,
        timeout_s=120,
        attach=True,
    )
    answers = [answer async for answer in agent.call(start)]
    output = b"".join(answer.data for answer in answers if isinstance(answer, calls.Output))
    return Ran(answers[-1].exit_code, output.decode().strip())


async def output_of(agent, shell, **options):
    ran = await run_in(agent, shell, **options)
    assert ran.exit_code == 0, ran.output
    return ran.output


async def eventually(condition, timeout_s=120):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.02)
