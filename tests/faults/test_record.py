"""PostgreSQL is the record: all else can be lost, and no secret is in it."""

import os
import shutil
import signal
import uuid
from contextlib import suppress

from sandlot_shared.store.projections import queue
from tests.chaos.hosts import frozen
from tests.faults.probes import connected
from tests.stacks import eventually
from tests.store.samples import TABLES, projection_rows
from tests.support import files_under, vmm_pids


def test_operations_finish_after_jetstreams_disk_is_wiped(api, stack):
    box = api.create()
    with connected(stack) as (run, _, bus, subjects), frozen([stack.pid("worker")]):
        orders = run(bus.subscribe(subjects.orders()))
        run(bus.flush())
        operations = [api.post(f"/v1/sandboxes/{box}/pause"), api.begin_create()]
        for _ in operations:
            run(orders.next_msg(timeout=30))
        with frozen([stack.pid("nats")]):
            shutil.rmtree(stack.data_dir / "nats/jetstream")
            # The worker goes too, with the order that may already be in its socket.
            for name in ("worker", "nats"):
                os.kill(stack.pid(name), signal.SIGKILL)
    assert [api.finish(each)["state"] for each in operations] == ["succeeded"] * 2
    assert api.info(box)["state"] == "paused"


def test_a_delete_does_not_need_the_worker_which_obeys_it_later(api, stack):
    box = api.create()
    with frozen([stack.pid("worker")]):
        api.do("delete", box)
        assert box in vmm_pids(stack)

    @eventually
    def destroyed():
        assert not list(stack.data_dir.glob("worker/machines/*"))

    destroyed()


def test_a_vm_that_died_with_no_worker_is_never_replaced_by_a_blank_one(api, stack):
    box = api.create()
    with frozen([stack.pid("worker")]):
        os.kill(vmm_pids(stack)[box][0], signal.SIGKILL)
        pause = api.post(f"/v1/sandboxes/{box}/pause")
        stack.kill("worker")
    assert api.finish(pause)["error"]["code"] == api.info(box)["cause"] == "vm_lost"


def test_no_secret_is_in_the_database_the_bus_or_any_file_outside_the_guest(api, stack):
    secret, visible = uuid.uuid4().hex, uuid.uuid4().hex
    with connected(stack) as (run, database, bus, subjects):
        traffic = run(bus.subscribe(f"sandlot.{subjects.region}.>"))
        run(bus.flush())
        box = api.create(env={"TOKEN": secret}, metadata={"visible": visible})
        stack.kill("worker")
        assert api.output(box, f"test $TOKEN = {secret} && echo same") == "same"
        run(bus.flush())
        sent = b"".join(run(traffic.next_msg()).data for _ in range(traffic.pending_msgs))
        files = []
        for path in files_under(stack.data_dir):
            if path.is_file() and not any(part.startswith("volume") for part in path.parts):
                with suppress(FileNotFoundError):
                    files.append(path.read_bytes())
        for haystack in (sent, b"".join(files)):
            assert visible.encode() in haystack
            assert secret.encode() not in haystack
        assert run(database.fetchval("SELECT count(*) FROM sandbox_env")) == 1
        api.do("delete", box)
        assert run(database.fetchval("SELECT count(*) FROM sandbox_env")) == 0


def test_a_worker_leaves_another_databases_sandboxes_alone(api, stack):
    box = api.create()
    api.run(box, "touch mine")
    identity = stack.data_dir / "worker" / "identity.json"
    true_identity = identity.read_text()
    identity.write_text('{"version": 1, "database_id": "another"}')
    try:
        os.kill(stack.pid("worker"), signal.SIGKILL)

        @eventually
        def refuses():
            assert "another database" in (stack.data_dir / "logs" / "worker.log").read_text()

        refuses()
    finally:
        identity.write_text(true_identity)
    assert eventually(api.output)(box, "ls") == "mine"


def test_rebuilt_projections_equal_the_live_ones(api, stack):
    running, paused, deleted = (api.create(name=f"box{n}") for n in range(3))
    api.finish(api.post("/v1/templates/rebuilt/builds", json={"sandbox_id": running}))
    api.do("pause", paused)
    api.do("delete", deleted)
    api.finish(api.post("/v1/volumes", json={"name": "rebuilt", "size_mib": 16}))
    batch = api.finish(api.post("/v1/sandboxes/batch", json={"count": 1}))
    api.do("delete", *batch["result"]["sandbox_ids"])
    api.patch(f"/v1/sandboxes/{running}", json={"metadata": {"test": api.mark, "é": "☃"}})
    with connected(stack) as (run, database, _, _):
        live = run(projection_rows(database))
        # A replica needs a second region, which the chaos run has.
        assert {table for table, rows in live.items() if not rows} <= {*queue.TABLES, "replicas"}
        run(database.execute(f"TRUNCATE {', '.join(TABLES)}"))
        stack.cli("admin", "rebuild-projections")
        assert run(projection_rows(database)) == live
    api.do("wake", paused)
    assert api.output(paused, "echo awake") == "awake"
