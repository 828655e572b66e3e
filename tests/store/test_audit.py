"""Changes of configuration as events."""

import asyncio
from datetime import timedelta

from sandlot_shared.domain import events
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.store.config import tenants, webhooks
from sandlot_shared.store.log import audit, history, outbox
from sandlot_shared.store.projections import writes
from sandlot_shared.store.state import workers
from sandlot_shared.store.statements import Statement
from tests.store.samples import STATUS


async def run(store, statement):
    return await store.pool.fetch(statement.text, *statement.values)


async def told(store, tenant_id, **wanted):
    scan = await history.scan(store, tenant_id, Filter(**wanted), limit=100)
    return [(each.event, each.actor) for each in map(history.decoded, scan.events)]


async def test_concurrent_changes_all_commit_and_a_rebuild_passes_over_them(store):
    changes = [(events.SecretSet(f"s{n}"), f"ky{n % 2}") for n in range(20)]
    await asyncio.gather(*(run(store, audit.record("tn1", *each)) for each in changes))
    await run(store, audit.record(audit.OPERATOR, events.WorkerLost("w9"), None))
    assert await writes.rebuild(store) == 0
    assert set(await told(store, "tn1")) == set(changes)
    assert set(await told(store, "tn1", actor="ky1")) == set(changes[1::2])
    assert set(changes) < {(each.event, each.actor) for each in await outbox.pending(store, 100)}


async def test_a_change_that_changes_nothing_has_no_event(store):
    put = "INSERT INTO host_lists VALUES ($1, '{}') ON CONFLICT DO NOTHING RETURNING name"
    event = events.HostListSet("a", ())
    for returned in (["a"], []):
        change = audit.recorded(Statement(put, ["a"]), audit.OPERATOR, event, "ky1")
        assert [row["name"] for row in await run(store, change)] == returned
    assert await told(store, audit.OPERATOR, types=("host_list.*",)) == [(event, "ky1")]


async def test_a_worker_joins_is_lost_and_returns_once_each(store):
    def beat(grace_s):
        return workers.record_heartbeat(store, "w9", STATUS, True, timedelta(seconds=grace_s))

    await asyncio.gather(beat(-1), beat(-1), beat(-1))
    now = await store.pool.fetchval("SELECT now()")
    await asyncio.gather(workers.mark_lost(store, now), workers.mark_lost(store, now))
    assert await beat(600)
    for _ in range(2):
        await workers.mark_returned(store, "w9")
    assert [each for each, _ in await told(store, audit.OPERATOR) if each.worker_id == "w9"] == [
        events.WorkerJoined("w9", STATUS.address),
        events.WorkerLost("w9"),
        events.WorkerReturned("w9"),
    ]


async def test_a_webhook_that_is_given_up_says_so_once(store):
    tenant_id, key = await tenants.ensure_tenant(store, "acme"), bytes(32)
    await webhooks.put(store, key, tenant_id, "hook", "https://example.com/a", Filter(), None)
    await history.number_committed(store)
    assert not await webhooks.claim_due(store, key, timedelta(minutes=1)), "not its own creation"
    await run(store, audit.record(tenant_id, events.SecretSet("token"), None))
    await history.number_committed(store)
    (claim,) = await webhooks.claim_due(store, key, timedelta(minutes=1))
    assert not await webhooks.advance(store, claim._replace(turn=claim.turn - 1), None)
    assert await webhooks.advance(store, claim, None)
    disabled = events.WebhookDisabled("hook", "deliveries_failed")
    assert await told(store, tenant_id, types=("webhook.disabled",)) == [(disabled, None)]
