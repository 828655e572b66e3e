import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.agent import AgentDisconnected
from tests.microvm.footprint import descriptors, is_alive
from tests.vm_fixtures import run_in


async def assert_ends(machine, cause):
    assert (await machine.ended).cause == cause
    assert not is_alive(machine.pid)
    assert not any(folder.exists() for folder in machine.resources.record.cgroup.folders)
    with pytest.raises(Failed) as failure:
        await machine.pause()
    assert failure.value.cause == cause
    assert machine.resources.files.disk.exists()
    await machine.destroy()
    await machine.destroy()
    assert not machine.resources.files.disk.exists()


# Each VMM is process 1 of its namespace, and so gets only signals that it handles, as SIGHUP.
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
async def test_the_vmm_is_killed(launch, number):
    before = descriptors()
    machine = await launch()
    os.kill(machine.pid, number)
    await machine.ended
    assert descriptors() == before
    await assert_ends(machine, Cause.VMM_EXITED)


async def test_the_vmm_runs_out_of_memory(launch):
    machine = await launch()
    cgroup = machine.resources.record.cgroup
    v1 = ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"]
    for name in v1 if cgroup.version == 1 else ["memory.max"]:
        if (limit := Path(cgroup.memory, name)).exists():
            limit.write_text(str(160 * 2**20))
    with suppress(AgentDisconnected):
        await run_in(machine.agent, "python3 -c 'b\"x\" * 300_000_000'")
    await assert_ends(machine, Cause.HOST_OUT_OF_MEMORY)


async def test_a_guest_may_use_all_its_memory(launch):
    machine = await launch()
    assert (await run_in(machine.agent, "python3 -c 'b\"x\" * 380_000_000'")).exit_code == 0
