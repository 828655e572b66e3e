"""Fills a database with what tenants and operators set, which is no part of any history."""

from datetime import UTC, datetime, timedelta

from sandlot_shared.domain.placement import Quota
from sandlot_shared.protocol import calls, command_reports, wire
from sandlot_shared.protocol.subscriptions import Filter, Place
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import defaults, host_lists, quotas, tenants, webhooks
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state.record import writing
from tests.stored.reading import KEY, TENANT

SECRET = "not a secret"
FAILED_DELIVERY = wire.Delivery(
    event_id="an event",
    type="sandbox.created",
    at=datetime(2026, 1, 1, tzinfo=UTC),
    attempt=1,
    status=503,
    error="busy",
    duration_ms=12.5,
)


async def fill(store):
    """After the histories, so that the webhook has events ahead of it."""
    tenant_id = await tenants.find_tenant(store, TENANT)
    quota = Quota(sandboxes=5, memory_mib=4096, disk_mib=65536, volume_mib=1024, requests_per_s=2.5)
    await quotas.put(store, tenant_id, quota)
    await defaults.put(store, tenant_id, wire.Defaults(record=True), None)
    await _record_command(store, await sandboxes.resolve(store, tenant_id, "web"))
    await host_lists.put(store, "python", ["packages.example.com", "*.example.net:8443"])
    wanted = Filter(types=("sandbox.*", "command.exited"), metadata={"team": "a"})
    await webhooks.put(store, KEY, tenant_id, "audit", "https://example.com/hook", wanted, SECRET)
    await webhooks.replay(store, tenant_id, "audit", Place(2, 0), None)
    (claim,) = await webhooks.claim_due(store, KEY, timedelta(0))
    await webhooks.advance(store, claim._replace(failures=1), timedelta(0), FAILED_DELIVERY)


async def _record_command(store, sandbox):
    start = calls.StartCommand("cm1", "", shell="make", session="build")
    text, values = await writing.opening(store, KEY, sandbox, start)
    await store.pool.execute(text, *values)
    report = command_reports.CommandReport(
        sandbox_id=sandbox.id,
        command_id=start.id,
        watch=(1, 1),
        status=calls.CommandStatus(start.id, 7, "user", ["make"], False, 0, None, cwd="/src"),
        started_at=FAILED_DELIVERY.at,
        ended_at=FAILED_DELIVERY.at + timedelta(seconds=2),
        end=calls.Exit("exited", 2),
        tails={"stderr": command_reports.Tail(b"no rule", 100)},
    )
    sealed = command_reports.seal(keys.worker_key(KEY, sandbox.worker_id), report)
    await writing.store_reports(store, KEY, sandbox.worker_id, [sealed])
