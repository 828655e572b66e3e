"""Erasing a tenant, with a real snapshotter's jobs on a folder and a simulated worker."""

import asyncio

import asyncpg
import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import Spec
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.protocol.transfers import Erase
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import revocations, tenants
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes, writes
from sandlot_shared.store.state import backups, erasures
from sandlot_snapshotter.jobs import Jobs
from sandlot_snapshotter.object_store import open_object_store
from tests.api_fixtures import refused
from tests.bus.conftest import until
from tests.bus.test_admin import bearer, operator_of, sandlot_admin

# A new table must go into `erasures.ROWS`, or into one of these.
BY_CASCADE = {"create_keys", "deliveries", "links", "staged_parts", "token_holders"}
OF_THE_REGION = {
    *("cell", "epochs", "host_lists", "migrations", "operator_keys", "public_layers", "workers"),
    *("backups", "backup_layers", "erasures", "removed_streams", "revocations", "create_routings"),
    *("sync_cursors", "peer_regions"),
}


async def rows_by_table(store):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    return {
        name: {row[0] for row in await store.pool.fetch(f"SELECT each::text FROM {name} AS each")}
        for (name,) in await store.pool.fetch(query)
    }


def mentioning(tables, ids):
    found = {
        name: {row for row in rows if any(each in row for each in ids)}
        for name, rows in tables.items()
    }
    return {name: rows for name, rows in found.items() if rows}


async def furnish(api, headers):
    """Gives a tenant some of everything, and returns the ids."""

    async def call(method, path, **body):
        answer = await api.request(method, f"/v1{path}", json=body, headers=headers)
        assert answer.is_success, answer.text
        return answer.json()

    async def operate(path, **body):
        operation = await call("POST", f"{path}?wait=60", **body)
        assert operation["state"] == "succeeded", operation
        ids.append(operation["id"])
        return operation["sandbox_id"]

    ids = []
    await call("PUT", "/secrets/token", value="hush")
    await operate("/volumes", name="data", size_mib=64)
    running = await operate("/sandboxes", env={"A": "b"}, volumes=[{"name": "data", "path": "/d"}])
    asleep = await operate("/sandboxes", env={"A": "b"})
    ids.append((await call("GET", "/volumes/data"))["id"])
    await operate(f"/sandboxes/{running}/snapshots", name="kept")
    await operate(f"/sandboxes/{asleep}/suspend")
    await operate("/sandboxes/batch", count=2, env={"A": "b"})
    await call("POST", "/templates/made/builds?wait=60", sandbox_id=running)
    await call("POST", f"/sandboxes/{running}/ports/80/links")
    await call("PUT", "/webhooks/hook", url="https://hooks.invalid/", types=["egress.*"])
    return [running, asleep, (await call("POST", "/keys", label="more"))["id"], *ids]


async def run_snapshotter(running, bus, folder):
    async def report(message):
        await bus.post(bus.subjects.transfer_reports("w"), message)

    objects = open_object_store(str(folder), str(folder.parent))
    jobs, orders = Jobs(objects, LayerCache(str(folder.parent)), b"", report), running.worker
    while True:
        while orders.snapshotter_orders:
            if isinstance(order := orders.snapshotter_orders.pop(), Erase):
                jobs.accept(order)
        await asyncio.sleep(0.05)


async def test_nothing_is_left_of_a_tenant_and_all_of_another(region, store, bus, tmp_path):
    async with region() as running, operator_of(running, store) as operator:
        api, gone, worker = running.api, running.tenant_id, running.worker
        stays = await tenants.ensure_tenant(store, "beta")
        other = bearer((await tenants.issue_key(store, stays)).key)
        gone_ids, other_ids = [gone, *await furnish(api, {})], await furnish(api, other)
        bucket = tmp_path / "bucket"
        for folder in f"tenants/{gone}/a/b", f"tenants/{stays}/a/b", "public/c":
            (bucket / folder).mkdir(parents=True)
            (bucket / folder / "manifest").touch()
            (bucket / folder / "unfinished#1").touch()
        backup_id = await backups.begin(store, "/backups/1", has_layers=False)
        await backups.protect(store, backup_id, await backups.layers_in_use(store.pool))
        await backups.finish(store, backup_id)
        await api.get("/v1/usage")
        before = await rows_by_table(store)
        assert before.keys() == erasures.ROWS.keys() | BY_CASCADE | OF_THE_REGION

        for confirm in "", stays:
            answer = await operator.delete("/tenants/acme", params={"confirm": confirm})
            refused(answer, 400, "invalid_request", "confirm")
        environ = {
            "SANDLOT_URL": str(api.base_url),
            "SANDLOT_OPERATOR_KEY": operator.headers["X-API-Key"],
        }

        # The worker holds a VM, and hears no order for it until the tenant's rows are gone.
        vm_id = gone_ids[1]
        worker.is_deaf_to = vm_id
        assert (await operator.delete(f"/tenants/acme?confirm={gone}")).status_code == 202
        refused(await api.get("/v1/sandboxes"), 401, "unauthorized")
        said = await sandlot_admin(environ, "tenant", "rm", "acme")
        assert "waiting for backups" in said and f"{backup_id} in /backups/1" in said
        assert (bucket / "tenants" / gone).exists()
        worker.orders.clear()
        worker.is_deaf_to = None

        async def is_dismissed():
            return (vm_id, Phase.GONE) in [(each.sandbox_id, each.goal) for each in worker.orders]

        await until(is_dismissed)
        successor = (await operator.put("/tenants/acme")).json()["id"]
        assert (await operator.delete(f"/tenants/acme?confirm={gone}")).json()["id"] == gone
        assert await tenants.find_tenant(store, "acme") == successor != gone

        async def is_done():
            assert not snapshotter.done(), snapshotter.exception()
            return (await operator.get(f"/erasures/{gone}")).json()["stage"] == "done"

        snapshotter = asyncio.create_task(run_snapshotter(running, bus, bucket))
        await backups.release(store, [backup_id])
        await until(is_done)
        snapshotter.cancel()
        paths = [str(each.relative_to(bucket)) for each in bucket.rglob("*")]
        assert not any(gone in each for each in paths)
        assert {f"tenants/{stays}/a/b/manifest", "public/c/manifest"} <= set(paths)

        after = await rows_by_table(store)
        left = mentioning(after, gone_ids)
        assert left.keys() == {"erasures", "removed_streams", "revocations", "events", "sync_log"}
        assert all(",operator,tenant." in row for row in left["events"])
        for table, rows in mentioning(before, [stays, *other_ids]).items():
            if table not in ("backups", "backup_layers"):
                assert len(mentioning(after, [stays, *other_ids])[table]) >= len(rows), table
        ends = (await operator.get("/events", params={"type": "tenant.*"})).json()["items"][-3:]
        assert [each["type"] for each in ends[::2]] == ["tenant.removal_started", "tenant.removed"]
        assert ends[0]["actor"] == ends[2]["actor"] is not None

        await writes.rebuild(store)
        woken = await api.post(f"/v1/sandboxes/{other_ids[1]}/wake?wait=60", headers=other)
        assert woken.json()["state"] == "succeeded"


async def create(store, tenant_id):
    sandbox_id, create_id = (new_id(kind, store.region) for kind in (Kind.SANDBOX, Kind.OPERATION))
    command = commands.Create(
        sandbox_id, tenant_id, Spec(template="base", queue_timeout_s=1), create_id
    )
    return (await append(store, sandboxes.SANDBOXES, sandbox_id, command)).state


async def delete(store, sandbox):
    command = commands.Request("delete", new_id(Kind.OPERATION, store.region))
    return (await append(store, sandboxes.SANDBOXES, sandbox.id, command, loaded=sandbox)).state


async def test_only_an_erasure_deletes_events_and_no_late_request_adds_any(store):
    gone, stays = [await tenants.ensure_tenant(store, name) for name in ("gone", "stays")]
    sandbox, other = await create(store, gone), await create(store, stays)
    await delete(store, other)
    assert not await erasures.purge(store, stays)
    await erasures.begin(store, gone)
    assert not await erasures.purge(store, gone)
    deleted = await delete(store, sandbox)
    assert await erasures.purge(store, gone)
    for late in create(store, gone), delete(store, deleted):
        with pytest.raises(RequestError, match="there is no"):
            await late
    for tenant_id in stays, "operator":
        with pytest.raises(asyncpg.RaiseError, match="insert-only"):
            await store.pool.execute("DELETE FROM events WHERE tenant_id = $1", tenant_id)
    assert await revocations.names(store, "reader") == [gone]
    assert await erasures.among(store, ["", gone, stays]) == ["", gone]
