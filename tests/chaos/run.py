"""One run: injects faults while the workload runs, then gathers the evidence for the checker."""

import asyncio
import itertools
import time
import traceback
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from random import Random

import httpx
import obstore
from obstore.store import S3Store

from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import writes
from tests.chaos import faults, location_probe
from tests.chaos.clients.caller import Caller
from tests.chaos.clients.keys import KeyUser
from tests.chaos.clients.moves import Mover
from tests.chaos.clients.observations import Observations
from tests.chaos.clients.sandboxes import SandboxUser
from tests.chaos.clients.volumes import VolumeUser
from tests.chaos.evidence import Evidence, RegionRecord
from tests.store.samples import projection_rows

_FAULTS_AT_ONCE = 3
_WARM_UP_S = 8
_SETTLING_S = 90


async def run(fleets, seed, kinds):
    """Returns the evidence, and how often each fault was injected."""
    (big, small), observed, stop = fleets, Observations(), asyncio.Event()
    headers, numbers = {"Authorization": f"Bearer {big.api_key}"}, itertools.count()
    with location_probe.listening() as seen:
        async with (
            httpx.AsyncClient(headers=headers, trust_env=False, timeout=20) as http,
            faults.MessageReplayer(big) as replayer,
            asyncio.TaskGroup() as tasks,
        ):

            def client(kind, *regions):
                return kind(regions, http, observed, Random(f"{seed} client {next(numbers)}"))

            clients = [key_user := client(KeyUser, *fleets), client(VolumeUser, big)]
            clients += [client(SandboxUser, big) for _ in big.workers]
            clients += (movers := [client(Mover, *fleets) for _ in small.workers])
            working = [tasks.create_task(_work(each, stop, observed)) for each in clients]
            subscribed = []
            for fleet in (big, big, small):
                observed.streams.append((fleet.region, events := []))
                subscribed.append(tasks.create_task(client(Caller, fleet).follow(events)))
            await asyncio.sleep(_WARM_UP_S)
            injector = faults.FaultInjector(fleets, replayer.replay)
            await _inject(injector, kinds, seed)
            stop.set()
            for fleet in fleets:
                await asyncio.to_thread(fleet.wait_until_ready)
            await asyncio.wait(working)
            # What was put off while a clock was ahead is due that much later.
            settling_s = _SETTLING_S + max(faults.JUMPS_S) * ("jump_clock" in kinds)
            evidence = await _gather(fleets, observed, seen, key_user, movers[0], settling_s)
            for each in subscribed:
                each.cancel()
    return evidence, injector.done + Counter(messages_redelivered=replayer.redelivered)


async def _work(client, stop, observed):
    """A client that meets an answer it cannot handle fails the run, but only at its end."""
    try:
        await client.run(stop)
    except Exception:
        observed.errors.append(traceback.format_exc())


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


async def _gather(fleets, observed, seen, key_user, mover, settling_s):
    async with AsyncExitStack() as cleanup:
        stores = {}
        for fleet in fleets:
            stores[fleet] = await open_store(fleet.settings.database_url, fleet.region)
            cleanup.push_async_callback(stores[fleet].close)
        tenant_id = await tenants.find_tenant(stores[fleets[0]], "default")
        deadline = time.monotonic() + settling_s
        while True:
            await asyncio.sleep(2)
            await mover.delete_relinquished_state()
            leftovers, recorded = [], {}
            for fleet, store in stores.items():
                leftovers += [f"{e} in {fleet.region}" for e in await _leftovers(fleet, store)]
            if leftovers and time.monotonic() < deadline:
                continue
            working_keys = await key_user.try_all()
            for fleet, store in stores.items():
                scan = await history.scan(store, tenant_id, limit=10**7)
                recorded[fleet.region] = list(map(history.decoded, scan.events))
            is_behind = any(len(ids) < len(recorded[name]) for name, ids in observed.streams)
            if not (working_keys or is_behind) or time.monotonic() > deadline:
                break
        regions = {}
        for fleet, store in stores.items():
            true_times = await asyncio.to_thread(fleet.database.true_times)
            live_rows = await projection_rows(store.pool)
            await writes.rebuild(store)
            rows = live_rows, await projection_rows(store.pool)
            regions[fleet.region] = RegionRecord(recorded[fleet.region], true_times, *rows)
    hosts = {each.address: (fleet.region, each.name) for fleet in fleets for each in fleet.hosts}
    rebooted = {box: at for fleet in fleets for box, at in fleet.rebooted.items()}
    slots = fleets[0].slots
    return Evidence(regions, observed, seen, hosts, slots, leftovers, working_keys, rebooted)


async def _leftovers(fleet, store):
    found = [f"a VM of {box} on {each.id}" for each in fleet.workers for box in each.sandbox_ids()]
    for query in (
        "SELECT 'the sandbox ' || id FROM sandboxes WHERE state <> 'deleted'",
        "SELECT 'capacity of ' || holder FROM capacity GROUP BY holder HAVING sum(slots_used) <> 0",
        "SELECT 'the template ' || name FROM templates WHERE has_versions OR is_building",
        "SELECT 'the volume ' || name FROM volumes WHERE name IS NOT NULL",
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
