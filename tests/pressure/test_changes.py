"""A guest counts as changed when it has worked since its newest stored capture, and only then."""

import asyncio

import pytest

from sandlot_shared.protocol import calls
from sandlot_shared.protocol.messages import Start
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_worker.sandboxes.changes import ChangeTracker
from sandlot_worker.sandboxes.idle import IdleTracker
from sandlot_worker.sandboxes.instances import flush_files
from tests.vm_fixtures import eventually, output_of


@pytest.fixture
async def watched(host, launch):
    machine, activity = await launch(), IdleTracker(None)
    tracker, layers = ChangeTracker(activity), []

    async def checkpoint():
        layers.append(layer_id := new_id(Kind.LAYER, "local"))
        await flush_files(machine, layer_id)
        await tracker.before_capture(machine, layer_id, memory=True)
        await host.capture(machine, layer_id, then_resume=True)
        tracker.after_capture(machine)
        assert tracker.is_changed(machine), "a capture that is not stored saves nothing"
        tracker.on_stored(layer_id)

    yield machine, activity, tracker, checkpoint
    await host.evict_layers(layers)


async def stays_unchanged(tracker, machine):
    for _ in range(7):
        await asyncio.sleep(1)
        assert not tracker.is_changed(machine)


async def test_an_idle_guest_is_unchanged_until_a_call(watched):
    machine, activity, tracker, checkpoint = watched
    assert tracker.is_changed(machine), "nothing is known after a worker's restart"
    tracker.on_start(machine, Start())
    await stays_unchanged(tracker, machine)
    with activity.during():
        await output_of(machine.agent, "echo work > file")
    assert tracker.is_changed(machine)
    await checkpoint()
    await stays_unchanged(tracker, machine)


@pytest.mark.parametrize("work", ["while :; do :; done", "while sleep 1; do date > f; sync; done"])
async def test_a_background_process_that_computes_or_writes_is_work(watched, work):
    machine, _, tracker, checkpoint = watched
    await output_of(machine.agent, f"({work}) > /dev/null 2>&1 &")
    await checkpoint()
    await eventually(lambda: tracker.is_changed(machine))


async def test_a_command_that_runs_on_is_work(watched):
    machine, _, tracker, checkpoint = watched
    start = calls.StartCommand(id=new_id(Kind.COMMAND, "local"), fingerprint="", shell="sleep 999")
    assert [answer async for answer in machine.agent.call(start)]
    await checkpoint()
    assert tracker.is_changed(machine)
