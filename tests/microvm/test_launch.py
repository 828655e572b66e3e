import asyncio
import itertools
import os
import signal
import time
from unittest.mock import Mock, call

import pytest

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_worker.agent import requests
from sandlot_worker.microvm import starter
from sandlot_worker.microvm.host.cgroups import Cgroup
from sandlot_worker.microvm.host.network import Network
from sandlot_worker.microvm.host.programs import HostError
from tests.microvm.footprint import footprint, is_alive
from tests.support import count
from tests.vm_fixtures import eventually, new_sandbox_id, output_of

IDENTITY = "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | base64; date +%s.%N"


@pytest.mark.soak
async def test_clones_differ_and_know_the_time(launch, fill_pool, monkeypatch):
    monkeypatch.setattr(requests, "prepare", prepare := Mock(wraps=requests.prepare))
    await fill_pool(2)
    # A warm-up can stir the generator too, so different draws would not prove this.
    assert prepare.call_args_list.count(call(None, True)) >= 2
    names = [new_sandbox_id() for _ in range(count(5, 20))]
    machines = await asyncio.gather(*(launch(sandbox_id=name) for name in names))
    assert {machine.source for machine in machines} == {"warm_pool", "base_snapshot"}
    seen = []
    for machine in machines:
        before = time.time()
        *identity, clock = (await output_of(machine.agent, IDENTITY)).split()
        assert before - 1 < float(clock) < time.time() + 1
        seen.append(identity)
    hostnames, machine_ids, randomness = zip(*seen, strict=True)
    assert list(hostnames) == names
    assert len(set(machine_ids)) == len(set(randomness)) == len(names)


async def test_a_new_size_boots_and_earns_a_base_by_its_second_launch(host, launch):
    size = Size(cpus=2, memory_mib=256, disk_mib=2048)
    booted = [await launch(size), await launch(size)]
    assert [machine.source for machine in booted] == ["boot", "boot"]
    await eventually(lambda: host.has_base(size))
    restored = await launch(size)
    assert restored.source == "base_snapshot"
    facts = "nproc; awk '/MemTotal/ {print $2}' /proc/meminfo; df -m --output=size / | tail -1"
    for machine in (booted[0], restored):
        cpus, memory_kib, disk_mib = map(int, (await output_of(machine.agent, facts)).split())
        assert cpus == 2
        assert 190 < memory_kib / 1024 <= 256
        assert 1900 < disk_mib <= 2048


async def test_a_build_from_the_base_needs_no_boot(host):
    machine = await host.start_built_in("base", Size(), print)
    await machine.destroy()
    assert machine.source == "base_snapshot"


async def test_a_stalled_boot_is_tried_again(launch, cgroups_made, monkeypatch):
    monkeypatch.setattr(starter, "BOOT_TIMEOUTS_S", (0.05, 120))
    machine = await launch(Size(disk_mib=1024))
    assert machine.source == "boot"
    assert len({folder.name for folder in cgroups_made}) == 2


async def test_the_pool_refills_and_shrinks(host, launch, fill_pool):
    counts = []

    async def count_changes():
        while await host.pool_changed.wait():
            host.pool_changed.clear()
            counts.append(host.pool_ready)

    host.pool_changed.clear()
    counting = asyncio.create_task(count_changes())
    clones = await fill_pool(2)
    machine = await launch()
    assert (machine.source, machine.paused) == ("warm_pool", False)
    assert machine.pid in clones
    refilled = await fill_pool(2)
    await fill_pool(0)
    assert not any(map(is_alive, refilled))
    counting.cancel()
    # The first two clones may arrive together.
    assert [count for count, _ in itertools.groupby(counts)] in ([1, 2, 1, 2, 0], [2, 1, 2, 0])


async def test_a_bad_clone_falls_through_to_the_base(launch, fill_pool):
    (clone,) = await fill_pool(1)
    os.kill(clone, signal.SIGKILL)
    # Nothing is awaited in between, so the pool has not noticed.
    machine = await launch()
    assert machine.source == "base_snapshot"
    assert await output_of(machine.agent, "echo fine") == "fine"


async def test_pause_and_resume_repeat_and_set_the_clock(launch):
    machine = await launch()
    await asyncio.gather(machine.pause(), machine.pause())
    assert machine.paused
    await asyncio.sleep(2)
    await asyncio.gather(machine.resume(), machine.resume())
    assert not machine.paused
    before = time.time()
    assert float(await output_of(machine.agent, "date +%s.%N")) > before - 1


@pytest.fixture
def cgroups_made(monkeypatch):
    made = []
    create = Cgroup.create

    def noting(cgroup, limits):
        made.extend(cgroup.folders)
        create(cgroup, limits)

    monkeypatch.setattr(Cgroup, "create", noting)
    return made


async def test_cancelled_launches_leave_nothing(host, host_settings, cgroups_made):
    baseline = footprint(host_settings)
    attempts = [(Size(), 0.001 * 1.6**step) for step in range(13)]
    attempts += [(Size(disk_mib=3000 + n), delay_s) for n, delay_s in enumerate((0.01, 0.1, 0.5))]
    cancelled = 0
    for size, delay_s in attempts:
        task = asyncio.create_task(host.launch(new_sandbox_id(), size))
        await asyncio.sleep(delay_s)
        # Over and over, so that the clean-up is cancelled too.
        while task.cancel():
            await asyncio.sleep(0.002)
        if task.cancelled():
            cancelled += 1
        else:
            await task.result().destroy()
        assert footprint(host_settings) == baseline
    assert cancelled and cgroups_made
    assert not [folder for folder in cgroups_made if folder.exists()]


async def test_a_failed_launch_says_why_and_leaves_nothing(
    host, host_settings, cgroups_made, monkeypatch
):
    def refuse():
        raise HostError("nft failed")

    baseline = footprint(host_settings)
    monkeypatch.setattr(Network, "create", refuse)
    with pytest.raises(Failed, match="nft failed") as failure:
        await host.launch(new_sandbox_id(), Size())
    assert failure.value.cause == Cause.START_FAILED
    assert footprint(host_settings) == baseline
    assert not [folder for folder in cgroups_made if folder.exists()]
