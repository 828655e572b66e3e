"""One run: injects faults while the workload runs, then gathers the evidence for the checker."""

import asyncio
import time
from collections import Counter, defaultdict
from random import Random

import httpx
import obstore
from obstore.store import S3Store

from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import writes
from tests.chaos import faults, location_probe
from tests.chaos.checker import Evidence
from tests.chaos.workload import Client, Observations
from tests.store.samples import projection_rows

_SUBSCRIBERS, _FAULTS_AT_ONCE = 2, 2
_WARM_UP_S = 8
_SETTLING_S = 150


async def run(fleet, seed, kinds):
    """Returns the evidence, and how often each fault was injected."""
    observed, stop = Observations(), asyncio.Event()
    working_count = len(fleet.workers) * fleet.slots - 1
    headers = {"Authorization": f"Bearer {fleet.api_key}"}
    with location_probe.listening() as seen:
        async with (
            httpx.AsyncClient(headers=headers, trust_env=False, timeout=20) as http,
            faults.MessageReplayer(fleet) as replayer,
            asyncio.TaskGroup() as tasks,
        ):
            clients = [
                Client(fleet, http, observed, Random(f"{seed} client {number}"))
                for number in range(working_count + _SUBSCRIBERS)
            ]
            working = [tasks.create_task(each.run(stop)) for each in clients[:working_count]]
            subscribed = [tasks.create_task(each.subscribe()) for each in clients[working_count:]]
            await asyncio.sleep(_WARM_UP_S)
            injector = faults.FaultInjector(fleet, replayer.replay)
            await _inject(injector, kinds, seed)
            stop.set()
            await asyncio.to_thread(fleet.wait_until_ready)
            await asyncio.wait(working)
            evidence = await _gather(fleet, observed, seen)
            for each in subscribed:
                each.cancel()
    return evidence, injector.done + Counter(messages_redelivered=replayer.redelivered)


async def _inject(injector, kinds, seed):
    permits, targets = asyncio.Semaphore(_FAULTS_AT_ONCE), defaultdict(asyncio.Lock)

    async def one(number, kind):
        try:
            async with targets[faults.target_of(kind)]:
                print(f"{time.strftime('%X')} fault {number} of {len(kinds)}: {kind}", flush=True)
                await asyncio.to_thread(injector.inject, kind, Random(f"{seed} fault {number}"))
                # Let the clients get some work under way, for the next fault to hit.
                await asyncio.sleep(2)
        finally:
            for _ in range(_FAULTS_AT_ONCE if kind in faults.LONG else 1):
                permits.release()

    async with asyncio.TaskGroup() as tasks:
        for number, kind in enumerate(kinds, 1):
            for _ in range(_FAULTS_AT_ONCE if kind in faults.LONG else 1):
                await permits.acquire()
            tasks.create_task(one(number, kind))


async def _gather(fleet, observed, seen):
    store = await open_store(fleet.settings.database_url, fleet.settings.region)
    try:
        tenant_id = await tenants.find_tenant(store, "default")
        deadline = time.monotonic() + _SETTLING_S
        while True:
            await asyncio.sleep(1)
            leftovers = await _leftovers(fleet, store)
            scan = await history.scan(store, tenant_id, limit=10**7)
            recorded = list(map(history.decoded, scan.events))
            is_behind = any(len(each) < len(recorded) for each in observed.streams)
            if not (leftovers or is_behind) or time.monotonic() > deadline:
                break
        live_rows = await projection_rows(store.pool)
        await writes.rebuild(store)
        rebuilt_rows = await projection_rows(store.pool)
    finally:
        await store.close()
    workers = {each.address: each.name for each in fleet.hosts}
    rows = live_rows, rebuilt_rows
    return Evidence(
        recorded, observed, seen, workers, fleet.slots, *rows, leftovers, fleet.rebooted
    )


async def _leftovers(fleet, store):
    found = [f"a VM of {box} on {each.id}" for each in fleet.workers for box in each.sandbox_ids()]
    for query in (
        "SELECT 'the sandbox ' || id FROM sandboxes WHERE state <> 'deleted'",
        "SELECT 'capacity of ' || holder FROM capacity WHERE slots_used <> 0",
        "SELECT 'the template ' || name FROM templates WHERE has_versions OR is_building",
        "SELECT 'the place in the queue of ' || target_id FROM queue",
        "SELECT 'the command ' || id FROM commands WHERE ended_at IS NULL",
        "SELECT 'a use of ' || layer_id FROM layer_uses",
        "SELECT 'an unnumbered event of ' || stream_id FROM events WHERE position IS NULL",
        "SELECT 'unnumbered activity of ' || stream_id FROM activity WHERE position IS NULL",
    ):
        found += [row[0] for row in await store.pool.fetch(query)]
    access = {
        k.lower(): v for k, v in fleet.bucket.items() if "KEY" in k or k == "AWS_ENDPOINT_URL"
    }
    bucket = S3Store.from_url(
        fleet.bucket["SANDLOT_STORE_URL"], config=access, client_options={"allow_http": True}
    )
    objects = await obstore.list(bucket, "tenants").collect_async()
    return found + [f"the object {each['path']}" for each in objects]
