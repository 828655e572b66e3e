"""A limit sets a least time. A guest without the limit shows that nothing else is that slow."""

import time

import pytest

from sandlot_shared.protocol import calls
from tests.vm_fixtures import output_of

MIB = 1024**2
READ = "dd if=/dev/vda of=/dev/null iflag=direct status=none"


async def large_reads(agent):
    await output_of(agent, f"{READ} bs=256k count=28", user="root")


async def small_reads(agent):
    await output_of(agent, f"{READ} bs=4k count=70", user="root")


async def download(agent):
    await output_of(agent, "truncate -s 1M /dev/shm/blob")
    answers = agent.call(calls.ReadFile(path="/dev/shm/blob"))
    assert sum([len(getattr(answer, "data", b"")) async for answer in answers]) == MIB


async def upload(agent):
    async def chunks():
        yield bytes(MIB)

    answers = [each async for each in agent.call(calls.WriteFile(path="/dev/shm/blob"), chunks())]
    assert answers[-1].size_bytes == MIB


@pytest.mark.parametrize(
    ("work", "limit"),
    [
        (large_reads, {"disk_mib_per_s": 1}),
        (small_reads, {"disk_operations_per_s": 10}),
        (download, {"network_mib_per_s": 0.125}),
        (upload, {"network_mib_per_s": 0.125}),
    ],
)
async def test_a_clone_keeps_to_the_rates_of_its_own_worker(restore, starter_with, work, limit):
    async def seconds_with(**settings):
        machine = await restore(starter=await starter_with(**settings))
        await output_of(machine.agent, "true")
        started = time.monotonic()
        await work(machine.agent)
        return time.monotonic() - started

    assert await seconds_with(**limit) > max(4, await seconds_with())
