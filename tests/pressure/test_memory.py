"""The worker acts on the memory that is really left, before the kernel kills anything."""

import asyncio
import secrets
from pathlib import Path

import pytest

from sandlot_shared.domain.errors import Cause
from sandlot_worker.microvm.host.cgroups import Limits
from tests.vm_fixtures import eventually, output_of

MIB = 1024**2


@pytest.fixture
async def small_group(host, monkeypatch):
    """New VMs share 512 MiB."""
    group = host._starter.cgroups.child(f"small-{secrets.token_hex(4)}")
    group.create(Limits(512 * MIB, cpus=8, tasks=4096))
    if group.version == 2:
        Path(group.memory, "cgroup.subtree_control").write_text("+cpu +memory +pids")
    monkeypatch.setattr(host._starter, "cgroups", group)
    watching = asyncio.create_task(host.monitor.watch(lambda: None))
    yield group
    watching.cancel()
    group.remove()


async def test_the_growing_sandbox_is_held_before_any_is_killed(small_group, host, launch):
    grower, neighbour = await launch(), await launch()
    await output_of(neighbour.agent, "echo at work")
    assert host.monitor.health().memory_total_mib == 512
    assert Path(f"/proc/{grower.pid}/oom_score_adj").read_text() == "500\n"
    await output_of(
        grower.agent, "(sleep 1; dd if=/dev/zero of=/dev/null bs=400M) > /dev/null 2>&1 &"
    )
    await eventually(lambda: grower.paused or grower.ended.done())

    assert grower.held.cause == Cause.HOST_OUT_OF_MEMORY
    assert (host.monitor.health().pressure, host.monitor.room_for_pools()) == ("memory", 0)
    assert await output_of(neighbour.agent, "echo alive") == "alive"
    assert not neighbour.held

    await host.capture(grower, layer_id := secrets.token_hex(8), then_resume=False)
    await grower.destroy()
    await host.evict_layers([layer_id])
    assert not neighbour.ended.done()
    assert host.monitor.has_room_to_wake(grower.held)
