"""Metrics and readiness."""

import os
import signal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from chaos.hosts import frozen
from sandlot import Sandbox
from sandlot_cli.stack.processes import Process
from sandlot_cli.stack.runtime import Runtime
from tests.api_fixtures import refused
from tests.history.conftest import METRICS
from tests.stacks import eventually
from tests.support import DIRECT


def reading(name, **labels):
    text = httpx.get(f"http://{METRICS}/metrics", **DIRECT).text
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"sandlot_{name}" and labels.items() <= sample.labels.items()
    )


@eventually
def reaches(least, name, **labels):
    assert reading(name, **labels) >= least


def test_prometheus_sees_latency_hits_denials_and_the_queue(stack, tenant, client):
    reaches(1, "pool_ready")
    wanted = [
        ("creates_total", {}),
        ("operation_duration_seconds_count", {"kind": "create", "state": "succeeded"}),
        ("egress_denials_total", {}),
        ("queue_depth", {}),
    ]
    before = [reading(name, **labels) for name, labels in wanted]
    box = Sandbox.create(client=client, network={"allow": ["allowed.test"]})
    assert box.run("getent hosts forbidden.test").denied
    stack.cli("admin", "tenant", "quota", tenant.name, "--sandboxes=1")
    Sandbox.create(client=client, wait=False)
    for (name, labels), earlier in zip(wanted, before, strict=True):
        reaches(earlier + 1, name, **labels)
    for name in ("creates_total", "operation_duration_seconds_count"):
        reaches(1, name, source=box.source)


def test_the_outbox_lags_and_nothing_is_ready_while_the_bus_hangs(stack, client, api):
    box = Sandbox.create(client=client)
    with frozen([stack.pid("nats")]):
        pause = box.pause(wait=False)
        refused(api.get("/readyz"), 503, "unavailable", "bus")
        reaches(1, "outbox_lag_seconds")
    client.wait(pause)
    stack.wait_until_ready()


def test_a_killed_worker_is_not_ready_at_once(stack, api):
    runtime, worker = (
        Runtime(stack.data_dir),
        Process.of("worker", stack.pid("worker"), signal.SIGKILL),
    )
    runtime.hold("worker", Process.of("test", os.getpid()))
    try:
        worker.stop(10)
        refused(api.get("/readyz"), 503, "unavailable", "worker")
        assert api.get("/readyz?of=api").is_success
    finally:
        runtime.release("worker")
    stack.wait_until_ready()
