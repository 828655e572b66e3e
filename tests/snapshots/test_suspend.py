"""Suspend and wake lose nothing."""

import base64
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api_fixtures import refused
from tests.faults.probes import slots_used
from tests.snapshots.workspace import Workspace, empty_layer_cache
from tests.stacks import eventually
from tests.support import count, vmm_pids

pytestmark = pytest.mark.soak


def test_every_cycle_keeps_memory_and_unsynced_writes(api, stack):
    box = Workspace(api, env={"TOKEN": "kept"})
    identity = api.output(box.id, "hostname; cat /etc/machine-id; echo $TOKEN")
    for cycle in range(count(4, 20)):
        box.advance()
        if cycle % 3 == 1:
            box.do("pause")
        assert box.do("suspend")["stored_bytes"] > 0
        if cycle % 3 == 2:
            empty_layer_cache(stack)
        assert box.do("wake") == {"source": "snapshot"}
    box.advance()
    assert api.output(box.id, "hostname; cat /etc/machine-id; echo $TOKEN") == identity


def test_a_suspended_sandbox_holds_nothing_and_a_call_wakes_it_on_time(api, stack):
    box = Workspace(api)
    box.do("suspend")

    @eventually
    def vm_is_gone():
        assert not vmm_pids(stack)

    vm_is_gone()
    assert (box.state, slots_used(stack)) == ("suspended", 0)
    time.sleep(2)
    before = time.time()
    with ThreadPoolExecutor(4) as callers:
        clocks = list(callers.map(lambda _: api.output(box.id, "date +%s.%N"), range(4)))
    assert all(before - 1 < float(clock) < time.time() + 1 for clock in clocks)
    box.do("suspend")
    assert api.get(f"/v1/sandboxes/{box.id}/files?path=/etc/hostname").text.strip() == box.id

    api.patch(f"/v1/sandboxes/{box.id}", json={"auto_wake": False})
    box.do("suspend")
    answer = api.post(f"/v1/sandboxes/{box.id}/commands", json={"shell": "true"})
    refused(answer, 409, "wrong_state", "/wake")


def test_no_acknowledged_write_falls_between_a_suspend_and_its_snapshot(api):
    box = Workspace(api)

    def suspend_again_and_again():
        for _ in range(count(4, 20)):
            time.sleep(0.3)
            box.do("suspend")
            # A command that was caught in the middle waits for this; a new one wakes it first.
            box.do("wake")

    with ThreadPoolExecutor(1) as other_client:
        suspending, written = other_client.submit(suspend_again_and_again), 0
        while not suspending.done():
            written += 1
            api.output(box.id, f"echo {written} >> log")
        suspending.result()
    assert api.output(box.id, "cat log").split() == [str(n + 1) for n in range(written)]


def test_a_running_command_and_its_stream_carry_on(api):
    box = Workspace(api)
    script = "echo before; until [ -e go ]; do sleep 0.1; done; echo after"
    with api.events("POST", f"/v1/sandboxes/{box.id}/commands", json={"shell": script}) as stream:
        events = [next(stream), next(stream)]
        box.do("suspend")
        time.sleep(1)
        assert box.state == "suspended"
        api.run(box.id, "touch go")
        events += stream
    output = b"".join(base64.b64decode(data["data"]) for _, _, data in events[1:-1])
    assert (output, events[-1][2]["exit_code"]) == (b"before\nafter\n", 0)


def test_a_disk_boots_without_its_memory(api, stack):
    box = Workspace(api)
    api.output(box.id, "echo safe > file; touch /dev/shm/volatile")
    box.do("suspend")
    empty_layer_cache(stack)
    assert box.do("wake", memory=False) == {"source": "boot"}
    assert api.output(box.id, "cat file; ls /dev/shm; hostname").split() == ["safe", box.id]


def test_a_failed_sandbox_gives_back_its_disk_and_never_an_older_snapshot(api, stack):
    box = Workspace(api)
    box.do("suspend")
    api.output(box.id, "echo newest > file; sync")
    os.kill(vmm_pids(stack)[box.id][-1], signal.SIGKILL)
    with api.events("GET", f"/v1/events?sandbox_id={box.id}&type=sandbox.failed") as stream:
        next(stream)
    stack.kill("worker")
    refused(api.post(f"/v1/sandboxes/{box.id}/wake"), 409, "wrong_state", '"memory": false')
    box.do("wake", memory=False)
    box.do("suspend")
    empty_layer_cache(stack)
    assert api.output(box.id, "cat file") == "newest"
