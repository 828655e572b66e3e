"""One run: the workload beside the faults, and then the gathering of the evidence."""

import asyncio
import time
from collections import Counter, defaultdict
from random import Random

import httpx
import obstore
from obstore.store import S3Store

from chaos import beacons, faults
from chaos.checker import Evidence
from chaos.workload import Client, Notes
from sandlot_shared.store import history, open_store, projections, sandboxes, tenants
from tests.store.samples import projection_rows

_SUBSCRIBERS, _FAULTS_AT_ONCE = 2, 2
_WARM_UP_S = 8
_SETTLING_S = 150


async def run(fleet, seed, kinds):
    """Returns the evidence, and how often each fault was inflicted."""
    notes, stop = Notes(), asyncio.Event()
    working_count = len(fleet.workers) * fleet.slots - 1
    headers = {"Authorization": f"Bearer {fleet.api_key}"}
    with beacons.listening() as seen:
        async with (
            httpx.AsyncClient(headers=headers, trust_env=False, timeout=20) as http,
            faults.Wiretap(fleet) as wiretap,
            asyncio.TaskGroup() as tasks,
        ):
            clients = [
                Client(fleet, http, notes, Random(f"{seed} client {number}"))
                for number in range(working_count + _SUBSCRIBERS)
            ]
            working = [tasks.create_task(each.run(stop)) for each in clients[:working_count]]
            subscribed = [tasks.create_task(each.subscribe()) for each in clients[working_count:]]
            await asyncio.sleep(_WARM_UP_S)
            inflictor = faults.Faults(fleet, wiretap.replay)
            await _inflict(inflictor, kinds, seed)
            stop.set()
            await asyncio.to_thread(fleet.wait_until_ready)
            await asyncio.wait(working)
            evidence = await _gather(fleet, clients[0], notes, seen)
            for each in subscribed:
                each.cancel()
    return evidence, inflictor.done + Counter(messages_redelivered=wiretap.redelivered)


async def _inflict(inflictor, kinds, seed):
    room, targets = asyncio.Semaphore(_FAULTS_AT_ONCE), defaultdict(asyncio.Lock)

    async def one(number, kind):
        try:
            async with targets[faults.target_of(kind)]:
                print(f"{time.strftime('%X')} fault {number} of {len(kinds)}: {kind}", flush=True)
                await asyncio.to_thread(inflictor.inflict, kind, Random(f"{seed} fault {number}"))
                # So that work gets done in between, for the next fault to hit.
                await asyncio.sleep(2)
        finally:
            for _ in range(_FAULTS_AT_ONCE if kind in faults.LONG else 1):
                room.release()

    async with asyncio.TaskGroup() as tasks:
        for number, kind in enumerate(kinds, 1):
            for _ in range(_FAULTS_AT_ONCE if kind in faults.LONG else 1):
                await room.acquire()
            tasks.create_task(one(number, kind))


async def _gather(fleet, client, notes, seen):
    store = await open_store(fleet.settings.database_url, fleet.settings.region)
    try:
        tenant_id = await tenants.find_tenant(store, "default")
        # A fork's children, where the parent was lost before anyone learned of them.
        for orphan in await sandboxes.search(store, tenant_id, limit=1000):
            if orphan.spec.parent_id:
                await client.delete(orphan.id)
        deadline = time.monotonic() + _SETTLING_S
        while True:
            await asyncio.sleep(1)
            recorded = (await history.scan(store, tenant_id, limit=10**7)).events
            leftovers = await _leftovers(fleet, store)
            is_behind = any(len(each) < len(recorded) for each in notes.streams)
            if not (leftovers or is_behind) or time.monotonic() > deadline:
                break
        live_rows = await projection_rows(store.pool)
        await projections.rebuild(store)
        rebuilt_rows = await projection_rows(store.pool)
    finally:
        await store.close()
    workers = {each.address: each.name for each in fleet.hosts}
    return Evidence(recorded, notes, seen, workers, fleet.slots, live_rows, rebuilt_rows, leftovers)


async def _leftovers(fleet, store):
    found = [f"a VM of {box} on {each.id}" for each in fleet.workers for box in each.sandbox_ids()]
    for query in (
        "SELECT 'the sandbox ' || id FROM sandboxes WHERE state <> 'deleted'",
        "SELECT 'capacity of ' || holder FROM capacity WHERE slots_used <> 0",
        "SELECT 'a use of ' || layer_id FROM layer_uses",
        "SELECT 'an unnumbered event of ' || stream_id FROM events WHERE position IS NULL",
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
