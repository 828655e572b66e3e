import asyncio
import json
import os
import signal
import subprocess
import sys

import msgspec
import pytest

from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.sizes import Size
from sandlot_shared.runtime.processes import ProcessId
from sandlot_worker.microvm.host.processes import Process
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.records import MachineFiles
from sandlot_worker.microvm.release import release_host
from sandlot_worker.microvm.vm_host import VmHost
from tests.microvm.footprint import is_alive, mounts_and_loop_devices
from tests.vm_fixtures import eventually, opened, output_of, temporary_host_settings


@pytest.fixture
async def orphans(request):
    """A data folder whose worker was killed, and the pids of its sandboxes."""
    with temporary_host_settings() as settings:
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.microvm.doomed_worker", settings.data_dir),
            cwd=request.config.rootpath,
            stdout=subprocess.PIPE,
        )
        try:
            pids = json.loads(await worker.stdout.readline())
        finally:
            if worker.returncode is None:
                worker.kill()
            await worker.wait()
        yield settings, pids


async def test_vms_outlive_their_worker_until_the_host_is_released(orphans):
    settings, pids = orphans
    everything = MachineFiles.all_in(Layout(settings))
    cgroups = [folder for files in everything for folder in files.record().cgroup.folders]
    (clone,) = [files for files in everything if files.sandbox_id() is None]
    clone_pid = clone.process_id().pid
    # As if the worker had died between starting this VMM and noting its pid.
    (clone.folder / "process.json").unlink()
    os.kill(pids["dead"], signal.SIGKILL)
    await eventually(lambda: not is_alive(pids["dead"]))

    async with opened(settings) as host:
        assert is_alive(clone_pid)
        assert host.has_base(Size())
        machines = {machine.sandbox_id: machine for machine in await host.adopt()}
        assert not is_alive(clone_pid)
        assert not clone.disk.exists()
        assert machines.keys() == pids.keys()
        assert machines["dead"].ended.result().cause == Cause.VM_LOST
        assert (machines["running"].paused, machines["paused"].paused) == (False, True)
        await machines["paused"].resume()
        for name in ("running", "paused"):
            assert machines[name].pid == pids[name]
            assert await output_of(machines[name].agent, "cat /dev/shm/note") == name
        os.kill(pids["paused"], signal.SIGKILL)
        assert (await machines["paused"].ended).cause == Cause.VMM_EXITED
        assert (await host.launch("later", Size())).source == "base_snapshot"
        with pytest.raises(HostError, match="another worker"):
            await VmHost.open(settings)
        with pytest.raises(HostError, match="another worker"):
            release_host(settings)
    assert is_alive(pids["running"])

    everything = MachineFiles.all_in(Layout(settings))
    cgroups += [folder for files in everything for folder in files.record().cgroup.folders]
    release_host(settings)
    release_host(settings)
    assert not any(is_alive(files.process_id().pid) for files in everything)
    assert not [folder for folder in cgroups if folder.exists()]
    assert mounts_and_loop_devices(settings) == []

    async with opened(settings) as host:
        machines = {machine.sandbox_id: machine for machine in await host.adopt()}
        assert machines.keys() == {*pids, "later"}
        for machine in machines.values():
            assert machine.ended.result().cause == Cause.VM_LOST
            assert machine.resources.files.disk.exists()


def test_a_process_that_took_over_a_pid_is_not_found():
    this = ProcessId.of(os.getpid())
    Process.find(this).close()
    assert Process.find(msgspec.structs.replace(this, start_ticks=this.start_ticks - 1)) is None
    assert Process.find(msgspec.structs.replace(this, boot_id="an earlier boot")) is None
