"""Two apis, two schedulers, three NATS servers and two workers that have joined, each on a host."""

import asyncio
import json
import re
import signal
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import nats
import pytest

from sandlot import Client, Sandbox
from sandlot_cli.deploy.invitation import read_invitation
from sandlot_shared.protocol import link_tls
from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import split_address
from tests.api_fixtures import WAIT, Api, refused, succeeded
from tests.chaos.fleet import GRACE_S, REGION, running_fleet
from tests.chaos.hosts import frozen, send
from tests.stacks import eventually
from tests.support import count, run_in_thread

SLOTS = 3


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with running_fleet(tmp_path_factory.mktemp("fleet"), workers=2, slots=SLOTS) as running:
        yield running


def api_of(fleet, number=0, key=None):
    return Api(SimpleNamespace(url=fleet.urls[number], api_key=key or fleet.api_key))


@pytest.fixture
def api(fleet):
    fleet.wait_until_ready()
    with api_of(fleet) as client:
        yield client


def worker_of(fleet, sandbox_id):
    (worker,) = (each for each in fleet.workers if sandbox_id in each.sandbox_ids())
    return worker


@contextmanager
def drained(fleet, worker):
    fleet.admin("drain", worker.id)
    try:
        yield
    finally:
        fleet.admin("drain", worker.id, "--undo")


def on_one_worker(fleet, api, *bodies):
    with drained(fleet, fleet.workers[1]):
        return [api.create(**body) for body in bodies]


def test_a_worker_has_only_its_own_subjects_and_its_link_only_its_own_certificate(fleet):
    first, second = fleet.workers
    invitation = read_invitation(fleet.admin("invite", first.id).stdout.encode("utf-16"))
    (credentials := fleet.folder / "borrowed.creds").write_text(invitation.credentials["worker"])

    async def errors_after_publishing(subject):
        errors = []

        async def note(error):
            errors.append(str(error))

        tls = ssl.create_default_context(cadata=invitation.nats_ca)
        options = {"user_credentials": str(credentials), "tls": tls, "error_cb": note}
        async with await nats.connect(invitation.nats_url.split(","), **options) as client:
            await client.publish(subject, b"{}")
            await client.flush()
            await asyncio.sleep(0.2)
        return errors

    own, foreign = (
        run_in_thread(errors_after_publishing(f"sandlot.{REGION}.activity.{each}"))
        for each in (first.id, second.id)
    )
    assert own == [] and "permissions violation" in foreign[0]

    listed = {each["id"]: each for each in json.loads(fleet.admin("workers", "--json").stdout)}
    address = split_address(listed[first.id]["status"]["address"].removeprefix("tls://"))
    trusting = link_tls.client_context(invitation.worker_key)
    with trusting.wrap_socket(socket.create_connection(address)) as link:
        assert link.version() == "TLSv1.3"
    with pytest.raises(ssl.SSLCertVerificationError), socket.create_connection(address) as link:
        link_tls.client_context(keys.new_key()).wrap_socket(link)


def test_a_workers_folder_takes_no_other_workers_invitation_and_no_up(fleet):
    first, invitation = fleet.workers[0], fleet.admin("invite", "another").stdout
    place = ("--listen", "127.0.0.1:0", "--data-dir", first.stack.data_dir)
    refusal = first.stack.cli("join", "-", *place, input=invitation, check=False)
    assert f"is the worker {first.id}'s" in refusal.stderr
    assert "Start it with `sandlot join`" in first.stack.cli("up", *place, check=False).stderr


@pytest.mark.soak
def test_a_burst_through_two_apis_waits_its_turn_and_starves_nobody(fleet, api):
    with api_of(fleet, 1) as second, api_of(fleet, key=fleet.new_tenant("modest")) as modest:
        second.mark = api.mark
        with ThreadPoolExecutor(8) as threads:
            senders = [api, second] * count(10, 50)
            list(threads.map(lambda each: each.begin_create(queue_timeout_s=600), senders))

        def ids(state):
            wanted = {"state": state, "metadata": f"test={api.mark}"}
            return [each["id"] for each in api.get("/v1/sandboxes", params=wanted).json()["items"]]

        @eventually
        def full():
            assert (len(ids("running")), len(ids("creating"))) == (6, len(senders) - 6)

        full()
        hurried = modest.finish(modest.begin_create(queue_timeout_s=0))
        assert "2 out of slots" in hurried["error"]["message"]
        latecomer = modest.begin_create()
        api.do("delete", ids("running")[0])
        assert modest.finish(latecomer)["state"] == "succeeded"
        assert len(ids("running")) == 5


def test_quotas_and_rate_limits(fleet):
    with api_of(fleet, key=fleet.new_tenant("limited")) as limited:
        fleet.admin("tenant", "quota", "limited", "--sandboxes=1", "--memory-mib=600")
        too_large = limited.finish(limited.begin_create(memory_mib=1024))["error"]
        assert (too_large["code"], too_large["fault"]) == ("quota_exceeded", "caller")
        first = limited.create()
        second = limited.finish(limited.begin_create(queue_timeout_s=0))
        assert "quota is 1 live sandboxes" in second["error"]["message"]
        waiting = limited.begin_create()
        limited.do("suspend", first)
        assert limited.finish(waiting)["state"] == "succeeded"

        fleet.admin("tenant", "quota", "limited", "--requests-per-s=0.001")
        assert limited.get("/v1/sandboxes").is_success
        refused(answer := limited.get("/v1/sandboxes"), 429, "rate_limited")
        assert answer.headers["Retry-After"]
        changes = "--requests-per-s=off", "--disk-mib=1000"
        shown = fleet.admin("tenant", "quota", "limited", *changes, "--json").stdout
        limits = {"sandboxes": 1, "memory_mib": 600, "disk_mib": 1000, "requests_per_s": None}
        assert json.loads(shown) == limits | {"volume_mib": None}
    assert (
        "whole number"
        in fleet.admin("tenant", "quota", "limited", "--sandboxes=x", check=False).stderr
    )


def test_a_drain_moves_memory_and_calls_meanwhile_wait(fleet, api):
    running, paused = on_one_worker(fleet, api, {"auto_wake": False}, {})
    api.output(running, "echo kept > /dev/shm/note; sleep 999 &> /dev/null &")
    api.do("pause", paused)
    old = worker_of(fleet, running)
    with ThreadPoolExecutor(1) as thread:
        draining = thread.submit(fleet.admin, "drain", old.id)
        for _ in range(2000):
            assert api.output(running, "cat /dev/shm/note; pgrep -c sleep") == "kept\n1"
            if draining.done():
                break
    assert f"{paused} is suspended" in draining.result().stderr
    assert worker_of(fleet, running) is not old and not old.sandbox_ids()
    fleet.admin("drain", old.id, "--undo")


def test_a_drain_copies_ahead_while_calls_go_on_and_survives_crashes(fleet, api):
    succeeded(api.post("/v1/volumes", json={"name": "moving", "size_mib": 64}, params=WAIT))
    (box,) = on_one_worker(fleet, api, {"volumes": [{"name": "moving", "path": "/work"}]})
    source, destination = fleet.workers
    api.output(box, "echo early | tee /dev/shm/note /work/note")

    @eventually
    def recorded(event_type, count=1):
        found = api.history(sandbox_id=box, type=event_type)
        assert len(found) >= count
        return found

    with ThreadPoolExecutor(1) as thread:
        with frozen([stuck := destination.stack.pid("snapshotter")], may_be_gone=True):
            draining = thread.submit(fleet.admin, "drain", source.id)
            recorded("sandbox.fetching")
            # A caller's operation does not wait for the fetch, and the drain begins again.
            api.do("snapshots", box)
            recorded("sandbox.fetching", 2)
            api.output(box, "echo late | tee -a /dev/shm/note /work/note")
            for scheduler in fleet.schedulers:
                scheduler.kill()
                scheduler.start()
            send([stuck], signal.SIGKILL)
        draining.result()
    fleet.admin("drain", source.id, "--undo")
    assert worker_of(fleet, box) is destination
    assert api.output(box, "cat /dev/shm/note /work/note").split() == ["early", "late"] * 2
    operations = api.get("/v1/operations", params={"target_id": box}).json()["items"]
    assert [(each["kind"], each["state"]) for each in operations[-2::-1]] == [
        ("snapshot", "canceled"),
        *((kind, "succeeded") for kind in ("snapshot", "snapshot", "suspend", "wake")),
    ]
    first, _, second, _ = (each["data"]["layer"]["id"] for each in recorded("sandbox.stored"))

    @eventually
    def nothing_is_left():
        caches = (LayerCache(str(each.stack.data_dir)) for each in fleet.workers)
        assert not [e for e in caches if e.folder(first).exists() or e.folder(second).exists()]

    nothing_is_left()


def test_a_template_starts_on_a_worker_that_did_not_build_it(fleet, api):
    """It was built in a clone, so its memory rests on the base snapshot of its builder."""
    builder, other = fleet.workers
    with Client(fleet.urls[0], fleet.api_key) as client:
        with drained(fleet, other):
            client.templates.build("roaming", image="base", ready="echo built > note")
        with drained(fleet, builder), Sandbox.create("roaming", client=client) as box:
            assert worker_of(fleet, box.id) is other and box.source == "base_snapshot"
            assert box.run("cat note").stdout == "built\n"


def test_an_outage_of_nats_loses_nothing(fleet, api):
    plain, leased = api.create(), api.create(on_worker_lost="restore")
    for server in fleet.nats:
        server.kill()
    time.sleep(GRACE_S + 3)
    assert api.output(plain, "echo served") == "served"
    frozen = api.post(f"/v1/sandboxes/{leased}/commands", json={"shell": "true"})
    refused(frozen, 503, "unavailable", "lease")
    for server in fleet.nats:
        server.start()
    eventually(lambda: api.output(leased, "true"))()
    api.do("pause", plain)
    assert not [e for e in api.history(type="sandbox.failed") if e["subject"] in (plain, leased)]


def test_a_worker_that_was_cut_off_gets_back_what_nobody_restored(fleet, api):
    plain, leased, asleep = on_one_worker(fleet, api, {}, {"on_worker_lost": "restore"}, {})
    for box in (plain, leased, asleep):
        api.output(box, "echo before > /dev/shm/note")
        api.do("snapshots", box)
        api.output(box, "echo after >> /dev/shm/note")
    api.do("suspend", asleep)
    host = worker_of(fleet, plain).host
    with ThreadPoolExecutor(1) as thread, host.cut_from([e for e in fleet.hosts if e is not host]):
        # This one is placed on the worker that has its bytes, and so must be placed again.
        waking = thread.submit(api.do, "wake", asleep)

        @eventually
        def restored():
            (event,) = api.history(sandbox_id=leased, type="sandbox.restored") or [None]
            assert event
            return event["data"]

        assert restored()["age_s"] > GRACE_S
        rows = [row.split() for row in fleet.admin("workers").stdout.splitlines()]
        assert [row[-1] for row in rows if row[1] == "silent"] == ["-"]
        assert api.output(leased, "cat /dev/shm/note") == "before"
        info = api.info(plain)
        assert (info["state"], info["cause"], info["fault"]) == (
            "failed",
            "worker_lost",
            "platform",
        )
        answer = api.post(f"/v1/sandboxes/{plain}/commands", json={"shell": "true"}, params=WAIT)
        refused(answer, 409, "wrong_state", info["newest_snapshot_id"])
        waking.result()
        assert api.output(asleep, "cat /dev/shm/note") == "before\nafter"

    @eventually
    def is_back():
        assert api.output(plain, "cat /dev/shm/note") == "before\nafter"
        assert fleet.workers[0].sandbox_ids() == {plain}

    is_back()


@pytest.mark.soak_only
def test_a_revoked_worker_is_refused_and_its_host_joins_with_a_new_invitation(fleet, api):
    worker, old = fleet.workers[0], fleet.admin("invite", fleet.workers[0].id).stdout
    (leased,) = on_one_worker(fleet, api, {"on_worker_lost": "restore", "env": {"A": "b"}})
    api.do("snapshots", leased)
    fleet.admin("revoke", worker.id)

    @eventually
    def is_restored_elsewhere():
        assert api.history(sandbox_id=leased, type="sandbox.restored")

    is_restored_elsewhere()
    assert api.output(leased, "echo $A") == "b"
    api.do("delete", leased)
    worker.stack.down(force=True)
    eventually(fleet.admin)("forget", worker.id)

    place = ("--listen", f"{worker.host.address}:0", "--data-dir", worker.stack.data_dir)
    with worker.host.entered():
        refusal = worker.stack.cli("join", "-", *place, input=old, check=False)
    # The server hangs up as it refuses, and the reset can overtake its reason.
    (line,) = [each for each in refusal.stderr.splitlines() if not each.startswith("[")]
    assert re.search(r"(Authorization Violation|reset).* revoked, ask for a new invitation", line)
    fleet.join(worker)
    worker.id += "--2"
    (placed,) = on_one_worker(fleet, api, {"env": {"A": "c"}})
    assert api.output(placed, "echo $A") == "c" and worker.sandbox_ids() == {placed}
