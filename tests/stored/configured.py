"""Fills a database with what tenants and operators set, which is no part of any history."""

from datetime import UTC, datetime, timedelta

from sandlot_shared.domain.placement import Quota
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter, Place
from sandlot_shared.store.config import host_lists, quotas, tenants, webhooks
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
    quota = Quota(sandboxes=5, memory_mib=4096, disk_mib=65536, requests_per_s=2.5)
    await quotas.put(store, tenant_id, quota)
    await host_lists.put(store, "python", ["packages.example.com", "*.example.net:8443"])
    wanted = Filter(types=("sandbox.*", "command.exited"), metadata={"team": "a"})
    await webhooks.put(store, KEY, tenant_id, "audit", "https://example.com/hook", wanted, SECRET)
    await webhooks.replay(store, tenant_id, "audit", Place(2, 0), None)
    (claim,) = await webhooks.claim_due(store, KEY, timedelta(0))
    await webhooks.advance(store, claim._replace(failures=1), timedelta(0), FAILED_DELIVERY)
