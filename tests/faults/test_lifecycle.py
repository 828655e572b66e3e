"""Faults of the lifecycle that other platforms' users report."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.api_fixtures import WAIT, succeeded
from tests.chaos.hosts import frozen
from tests.faults.probes import SLOTS, connected, guest_answers, slots_used
from tests.stacks import eventually, footprint
from tests.support import count, vmm_pids

pytestmark = pytest.mark.soak


def test_racing_pauses_and_wakes_leave_the_state_true_to_the_vm(api, stack):
    box = api.create()
    (pid,) = vmm_pids(stack)[box]
    chance, seen = random.Random(1), set()

    def pair(verbs):
        for verb in verbs:
            api.do(verb, box)

    with ThreadPoolExecutor(2) as clients:
        for _ in range(count(30, 200)):
            list(clients.map(pair, [chance.sample(["pause", "wake"], 2) for _ in range(2)]))
            state = api.info(box)["state"]
            running = state == "running"
            assert guest_answers(pid, within_s=20 if running else 0.2) == running
            seen.add(state)
    assert seen == {"running", "paused"}


def test_one_key_and_redelivered_messages_make_one_vm(api, stack):
    def create(_):
        return succeeded(api.begin_create({"Idempotency-Key": api.mark}, WAIT))

    with connected(stack) as (run, _, bus, subjects):
        traffic = [run(bus.subscribe(each)) for each in (subjects.event(), subjects.orders())]
        traffic.append(run(bus.subscribe(subjects.reports())))
        run(bus.flush())
        with ThreadPoolExecutor(20) as clients:
            (box,) = {operation["sandbox_id"] for operation in clients.map(create, range(20))}
        api.run(box, "touch first")
        run(bus.flush())
        sent = [run(each.next_msg()) for each in traffic for _ in range(each.pending_msgs)]
        assert any(message.subject.startswith(subjects.orders("")) for message in sent)
        assert any(message.subject.startswith(subjects.event("")) for message in sent)

        def redeliver_then_pass_through():
            for message in reversed(sent):
                run(bus.jetstream().publish(message.subject, message.data))
            # Its order and its report queue behind the repeats.
            api.do("delete", api.create())

        machines = vmm_pids(stack)
        redeliver_then_pass_through()
        assert vmm_pids(stack) == machines and list(machines) == [box]
        assert api.output(box, "ls") == "first"

        api.do("delete", box)
        stack.kill("worker")
        redeliver_then_pass_through()
        assert (vmm_pids(stack), api.info(box)["state"]) == ({}, "deleted")


def test_delete_works_from_every_state_and_frees_capacity(api, stack):
    running, paused, failed = (api.create() for _ in range(3))
    api.do("pause", paused)
    os.kill(vmm_pids(stack)[failed][0], signal.SIGKILL)
    booting = [api.begin_create(disk_mib=3000 + n) for n in range(SLOTS - 2)]

    @eventually
    def all_placed():
        states = {api.get(each.headers["Location"]).json()["state"] for each in booting}
        assert "queued" not in states and api.info(failed)["state"] == "failed"

    all_placed()
    queued = api.begin_create()
    with frozen([stack.pid("worker")]):
        api.do("delete", queued.json()["sandbox_id"])
        deletes = [api.delete(f"/v1/sandboxes/{each.json()['sandbox_id']}") for each in booting]
    assert [api.finish(each)["state"] for each in deletes] == ["succeeded"] * len(booting)
    assert {api.finish(each)["state"] for each in (queued, *booting)} == {"canceled"}
    for box in (running, paused, failed, failed):
        api.do("delete", box)
    assert slots_used(stack) == 0
    assert not list(stack.data_dir.glob("worker/machines/*"))


def test_a_burst_waits_its_turn_or_fails_at_its_deadline(api, stack):
    holders = [api.create() for _ in range(SLOTS)]
    first, second = api.begin_create(), api.begin_create()
    impatient = api.finish(api.begin_create(queue_timeout_s=0))
    assert impatient["error"]["code"] == "no_capacity"
    assert "out of slots" in impatient["error"]["message"]
    api.do("delete", holders[0])
    assert api.finish(first)["state"] == "succeeded"
    assert api.get(second.headers["Location"]).json()["state"] == "queued"
    assert len(vmm_pids(stack)) == SLOTS


@pytest.mark.timeout(3600)
def test_cycles_with_crashes_leave_the_host_at_its_baseline(api, stack):
    def held():
        now = footprint(stack.data_dir)
        kept = ("worker/machines/*", "worker/volume/disks/*", "worker/records/*.json")
        files = [path for pattern in kept for path in stack.data_dir.glob(pattern)]
        vmms = now.vmms
        return vmms, now.mounts, now.loop_devices, now.cgroups, files

    baseline, chance = held(), random.Random(2)
    for cycle in range(count(18, 500)):
        creating = api.begin_create()
        time.sleep(chance.uniform(0, 0.3))
        if cycle % 6 == 0:
            stack.kill(("worker", "scheduler", "nats")[cycle // 6 % 3])
        if cycle % 2 == 0:
            assert api.finish(creating)["state"] == "succeeded"
        deleting = api.delete(f"/v1/sandboxes/{creating.json()['sandbox_id']}")
        if cycle % 18 == 3:
            stack.kill("worker")
        assert api.finish(deleting)["state"] == "succeeded"

    @eventually
    def back_at_baseline():
        assert held() == baseline

    back_at_baseline()
    assert slots_used(stack) == 0


def test_clones_differ_in_randomness_and_know_the_time(api):
    def check_clock_and_draw(box):
        before = time.time()
        clock, draw = api.output(box, "date +%s.%N; head -c 16 /dev/urandom | base64").split()
        assert before - 1 < float(clock) < time.time() + 1
        return draw

    draws = []
    for _ in range(count(4, 20)):
        created = succeeded(api.begin_create(params=WAIT))
        assert created["result"]["source"] == "base_snapshot"
        draws.append(check_clock_and_draw(created["sandbox_id"]))
        api.do("delete", created["sandbox_id"])
    assert len(set(draws)) == len(draws)
    box = api.create()
    api.do("pause", box)
    time.sleep(2)
    api.do("wake", box)
    check_clock_and_draw(box)


def test_a_killed_vmm_fails_its_sandbox_and_ends_its_commands(api, stack):
    box = api.create()
    with api.events("POST", f"/v1/sandboxes/{box}/commands", json={"shell": "sleep 300"}) as stream:
        next(stream)
        killed_at = datetime.now(UTC)
        os.kill(vmm_pids(stack)[box][0], signal.SIGKILL)
        lost = {"outcome": "sandbox_lost", "exit_code": None, "denied": []}
        assert list(stream) == [("exit", None, lost)]
    with api.events("GET", f"/v1/events?sandbox_id={box}&type=sandbox.failed") as stream:
        assert datetime.fromisoformat(next(stream)[2]["time"]) < killed_at + timedelta(seconds=5)
    info = api.info(box)
    assert (info["state"], info["cause"], info["fault"]) == ("failed", "vmm_exited", "unknown")


def test_a_guest_that_powers_off_is_at_fault(api):
    box = api.create()
    api.post(f"/v1/sandboxes/{box}/commands", json={"shell": "sleep 0.5; sudo poweroff"})
    with api.events("GET", f"/v1/events?sandbox_id={box}&type=sandbox.failed") as stream:
        next(stream)
    info = api.info(box)
    assert (info["state"], info["cause"], info["fault"]) == ("failed", "guest_shutdown", "guest")
