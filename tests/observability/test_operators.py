"""Metrics and readiness."""

import os
import re
import signal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sandlot import Sandbox
from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.state.runtime import Runtime
from tests.api_fixtures import refused
from tests.chaos.hosts import frozen
from tests.observability.conftest import METRICS, OPENED
from tests.observability.test_alerts import ALERTS
from tests.stacks import eventually
from tests.support import DIRECT


def samples():
    text = httpx.get(f"http://{METRICS}/metrics", **DIRECT).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def reading(name, **labels):
    return sum(
        sample.value
        for sample in samples()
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


def test_prometheus_sees_trouble_coming(stack, tenant, client):
    for name in ("disk_free_bytes", "memory_available_bytes", "store_up"):
        reaches(1, f"worker_{name}")
    assert reading("worker_disk_free_bytes") < reading("worker_disk_total_bytes")
    assert reading("worker_pressure") == 0

    client.webhooks.put("nobody", f"http://{OPENED}:9")
    box = Sandbox.create(client=client)
    box.files.write("unsaved", "work")
    reaches(1, "webhook_lag_seconds", state="failing")
    reaches(1, "checkpoint_age_seconds")
    client.webhooks.delete("nobody")

    failures = reading("operation_failures_total", cause="quota_exceeded", fault="caller")
    stack.cli("admin", "tenant", "quota", tenant.name, "--sandboxes=1")
    Sandbox.create(client=client, queue_timeout_s=1, wait=False)
    reaches(failures + 1, "operation_failures_total", cause="quota_exceeded", fault="caller")


@eventually
def test_the_alerts_read_only_metrics_that_exist(stack):
    named = set(re.findall(r"\bsandlot_\w+", ALERTS.read_text()))
    assert len(named) > 10
    assert named <= {sample.name for sample in samples()}
