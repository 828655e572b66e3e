"""A pool's clone that is woken on a hint, before its sandbox's order has come."""

import asyncio
import os
import signal

import pytest

from sandlot_shared.sizes import Size
from sandlot_worker.machines import head_starts
from sandlot_worker.machines.layout import Layout
from sandlot_worker.machines.records import MachineFiles
from tests.machines.footprint import is_alive
from tests.vm_fixtures import eventually, new_sandbox_id, output_of


@pytest.fixture
async def clone(fill_pool, monkeypatch):
    monkeypatch.setattr(head_starts, "_WAITS_FOR_ORDER_S", 3600)
    (pid,) = await fill_pool(1)
    return pid


async def test_it_is_kept_for_its_own_sandbox(host, host_settings, launch, clone):
    name, other = new_sandbox_id(), new_sandbox_id()
    host.expect(name)
    host.expect(name)
    assert (await launch(sandbox_id=other)).pid != clone
    claims = {each.sandbox_id() for each in MachineFiles.all_in(Layout(host_settings))}
    assert other in claims
    assert name not in claims
    machine = await launch(sandbox_id=name)
    assert (machine.pid, machine.source, machine.paused) == (clone, "warm_pool", False)
    assert await output_of(machine.agent, "hostname; cat /etc/hostname") == f"{name}\n{name}"


@pytest.mark.parametrize("waits_s", [0, 0.2])
async def test_it_is_destroyed_if_no_order_comes(host, clone, monkeypatch, waits_s):
    monkeypatch.setattr(head_starts, "_WAITS_FOR_ORDER_S", waits_s)
    host.expect(new_sandbox_id())
    await eventually(lambda: not is_alive(clone) and host.pool_ready == 1)


async def test_one_that_dies_after_its_answer_is_not_handed_out(host, launch, clone):
    host.expect(name := new_sandbox_id())
    woken = host._head_starts._woken[name]
    await woken.waking
    os.kill(clone, signal.SIGKILL)
    await woken.clone.ended
    machine = await launch(sandbox_id=name)
    assert await output_of(machine.agent, "hostname") == name


async def test_a_launch_that_is_canceled_leaves_nothing(host, clone):
    os.kill(clone, signal.SIGSTOP)
    host.expect(name := new_sandbox_id())
    launching = asyncio.create_task(host.launch(name, Size()))
    await asyncio.sleep(0)
    launching.cancel()
    os.kill(clone, signal.SIGCONT)
    with pytest.raises(asyncio.CancelledError):
        await launching
    assert not is_alive(clone)
