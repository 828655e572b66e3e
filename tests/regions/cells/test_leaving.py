"""A tenant loses a region in which it has replicas and sandboxes, by confinement or erasure."""

from sandlot import AsyncClient, AsyncSandbox
from sandlot_shared.store.state import erasures
from tests.api_fixtures import refused
from tests.bus.conftest import until
from tests.regions.cells.test_moves import WAIT, admin_of, create, get, operate, until_info


async def until_no_row(cell, query, tenant):
    async def has_none():
        return not await cell.store.pool.fetch(query, tenant.id)

    await until(has_none)


async def replicated_and_at_rest(cells, tenant):
    box = await create(tenant.eu, replica_region="us", env={"A": "b"})
    await until_info(tenant.eu, box, lambda e: e["replica_saved_at"])
    is_due = "SELECT FROM replications WHERE tenant_id = $1 AND due_at < now() + interval '5 min'"
    await until_no_row(cells.eu, is_due, tenant)
    return box


async def test_a_confinement_ends_the_replicas_outside_and_lets_sandboxes_out(cells, tenant):
    box, outside = await replicated_and_at_rest(cells, tenant), await create(tenant.us)
    async with admin_of(cells.eu) as admin:
        path = f"/v1/admin/tenants/{tenant.name}/regions"
        assert (await admin.put(path, json={"regions": ["eu"]})).is_success
    await until_info(tenant.eu, box, lambda e: e["replica_region"] is None)
    kept = "SELECT FROM replicas WHERE tenant_id = $1 AND region IS NOT NULL"
    await until_no_row(cells.us, kept, tenant)

    async with AsyncClient(cells.us.url, tenant.key) as client:
        await (await AsyncSandbox.get(outside, client=client)).move("eu")
    info = await get(tenant.eu, f"/sandboxes/{outside}")
    assert (info["region"], info["state"]) == ("eu", "running")


async def test_a_region_that_has_erased_the_tenant_takes_nothing_more(cells, tenant):
    box = await replicated_and_at_rest(cells, tenant)
    await erasures.begin(cells.us.store, tenant.id)
    await until(lambda: erasures.purge(cells.us.store, tenant.id))

    path = f"/sandboxes/{box}"
    snapshot_id = (await operate(tenant.eu, f"{path}/snapshots"))["result"]["snapshot_id"]
    await until_info(tenant.eu, box, lambda e: e["replica_error"] == "region_refused")
    for each in f"{path}/move", f"/snapshots/{snapshot_id}/copy":
        answer = await tenant.eu.post(f"/v1{each}", json={"region": "us"})
        refused(answer, 403, "permission_denied", "erased")

    # Until the old keeper has let go, no other region could get a replica, or the sandbox.
    await tenant.eu.delete(f"/v1{path}", params=WAIT)
    await until_no_row(cells.eu, "SELECT FROM replications WHERE tenant_id = $1", tenant)
    for table in "replicas", "events", "snapshots":
        query = f"SELECT FROM {table} WHERE tenant_id = $1"
        assert not await cells.us.store.pool.fetch(query, tenant.id)
