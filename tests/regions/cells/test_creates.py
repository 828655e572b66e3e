"""Which region serves a create, and that one key leaves one sandbox."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.placement import Quota
from sandlot_shared.store.config import quotas
from sandlot_shared.store.state import workers
from tests.api_fixtures import WAIT, refused, succeeded
from tests.bus.conftest import until


async def create(api, key=None, attempt=None, **body):
    headers = {"Idempotency-Key": key, "Sandlot-Attempt": attempt and str(attempt)}
    headers = {name: value for name, value in headers.items() if value}
    answer = await api.post("/v1/sandboxes", params=WAIT, json=body, headers=headers)
    return succeeded(answer)["sandbox_id"]


async def live(tenant):
    pages = [(await api.get("/v1/sandboxes")).json() for api in tenant.api.values()]
    return {each["id"] for page in pages for each in page["items"]}


async def until_compared(cells):
    async def is_settled():
        query = """
            SELECT EXISTS (SELECT FROM create_keys WHERE compared_with IS NOT NULL) OR EXISTS (
                SELECT FROM operations WHERE document->>'finished_at' IS NULL
            )
        """
        # Twice over, since one region's comparison starts deletes in the other.
        return not any([await cell.store.pool.fetchval(query) for cell in [*cells, *cells]])

    await until(is_settled)


@asynccontextmanager
async def with_free_slots(cell, count):
    async def is_known():
        return (await workers.list_workers(cell.store))[0].status.slots == cell.worker.status.slots

    before, (worker,) = cell.worker.status, await workers.list_workers(cell.store)
    cell.worker.status = replace(before, slots=worker.slots_used + count)
    try:
        await until(is_known)
        yield
    finally:
        cell.worker.status = before
        await until(is_known)


async def test_a_burst_fills_the_preferred_region_and_spills_into_the_next(cells, tenant):
    async with with_free_slots(cells.us, 3):
        apis = [tenant.eu, tenant.us] * 5
        made = await asyncio.gather(*(create(api, regions=["us", "eu"]) for api in apis))
    assert Counter(each[-2:] for each in made) == {"us": 3, "eu": 7}
    assert await live(tenant) == set(made)


async def test_a_create_waits_in_its_first_region_if_all_are_full(cells, tenant):
    for cell in cells:
        await quotas.put(cell.store, tenant.id, Quota(sandboxes=1))
    first, second = [await create(tenant.eu, regions=["us", "eu"]) for _ in range(2)]
    third = (await tenant.eu.post("/v1/sandboxes", json={"regions": ["us", "eu"]})).json()
    assert [first[-2:], second[-2:], third["id"][-2:], third["state"]] == [
        "us",
        "eu",
        "us",
        "queued",
    ]
    await tenant.eu.delete(f"/v1/sandboxes/{first}")
    succeeded(await tenant.eu.get(f"/v1/operations/{third['id']}", params=WAIT))


@pytest.mark.parametrize("fault", ["link", "scheduler"])
async def test_a_create_passes_over_a_region_that_is_down(cells, tenant, fault):
    cells.cut() if fault == "link" else cells.us.kill(fault)
    box = await create(tenant.eu, "key", regions=["us", "eu"])
    assert box.endswith("eu")
    await cells.heal()
    assert await create(tenant.us, "key", regions=["us", "eu"]) == box


async def test_bad_lists_of_regions_are_refused(tenant):
    for body, why in (
        ({"regions": ["us", "mars"]}, "mars"),
        ({"regions": []}, "regions"),
        ({"regions": "us"}, "regions"),
        ({"region": "us", "regions": ["us"]}, "does not go with"),
    ):
        refused(await tenant.eu.post("/v1/sandboxes", json=body), 400, "invalid_request", why)


async def test_a_snapshot_decides_the_region_and_its_name_means_no_other(tenant):
    boxes = [await create(api) for api in (tenant.eu, tenant.us)]
    for box in boxes:
        taken = await tenant.eu.post(
            f"/v1/sandboxes/{box}/snapshots", params=WAIT, json={"name": "a"}
        )
        snapshot_id = succeeded(taken)["result"]["snapshot_id"]
    assert (await create(tenant.eu, snapshot_id=snapshot_id, regions=["eu", "us"])).endswith("us")
    tenant.us.headers["Sandlot-Region"] = "eu"
    assert (await create(tenant.us, snapshot_id="a")).endswith("eu")
    assert (await create(tenant.us)).endswith("us")


async def test_a_body_too_large_for_the_bus_is_forwarded(tenant):
    body = b'{"regions": ["us", "eu"]' + b" " * 1_000_000 + b"}"
    box = succeeded(await tenant.eu.post("/v1/sandboxes", params=WAIT, content=body))["sandbox_id"]
    body = b'{"metadata": {"a": "b"}' + b" " * 1_000_000 + b"}"
    changed = (await tenant.eu.patch(f"/v1/sandboxes/{box}", content=body)).json()
    assert (changed["region"], changed["metadata"]) == ("us", {"a": "b"})
    refused(await tenant.eu.patch(f"/v1/sandboxes/{box}", content=body * 2), 413, "too_large")


async def test_a_retry_in_another_region_gets_the_first_sandbox_at_once(tenant):
    box = await create(tenant.eu, "key")
    assert await create(tenant.us, "key") == box
    other = await tenant.us.post(
        "/v1/sandboxes", json={"cpus": 2}, headers={"Idempotency-Key": "key"}
    )
    refused(other, 422, "idempotency_mismatch")
    racing = [
        await asyncio.gather(*(create(api, f"race {n}") for api in [tenant.eu, tenant.us] * 2))
        for n in range(5)
    ]
    assert [len(set(each)) for each in racing] == [1] * 5
    assert await live(tenant) == {box, *(each[0] for each in racing)}


async def test_e2bs_create_is_one_with_its_retry_too(tenant):
    sent = {"json": {"templateID": "base"}, "headers": {"Idempotency-Key": "key"}}
    first, second = [
        (await api.post("/sandboxes", **sent)).json() for api in (tenant.us, tenant.eu)
    ]
    assert first["sandboxID"] == second["sandboxID"]


async def test_duplicates_from_a_cut_end_as_the_sandbox_that_the_caller_has(cells, tenant):
    eu, us = tenant.eu, tenant.us

    async def use(api, box):
        succeeded(await api.post(f"/v1/sandboxes/{box}/pause", params=WAIT))
        return box

    before_the_cut = await create(us, "before")
    await until_compared(cells)
    cells.cut()
    kept = {await create(eu, "before")}
    await create(eu, "later")
    kept.add(await create(us, "later"))
    # The count of attempts beats the clocks.
    kept.add(await create(eu, "counted", attempt=2))
    await create(us, "counted", attempt=1)
    kept.add(await create(eu, "back again", attempt=1))
    await create(us, "back again", attempt=2)
    await create(eu, "back again", attempt=3)
    kept.add(await use(eu, await create(eu, "used")))
    await create(us, "used")
    in_eu, in_us = [await use(api, await create(api, "both used")) for api in (eu, us)]
    kept |= {in_eu, in_us}
    kept |= {await create(eu, "differs"), await create(us, "differs", cpus=2)}
    await create(eu, "done with")
    await us.delete(f"/v1/sandboxes/{await create(us, 'done with')}")
    await cells.heal()
    await until_compared(cells)

    assert await live(tenant) == kept
    for api, own, other in (eu, in_eu, in_us), (us, in_us, in_eu):
        (told,) = (await api.get("/v1/events?type=create.duplicated")).json()["items"]
        assert told["data"] == {
            "sandbox_ids": [own],
            "other_region": other[-2:],
            "other_sandbox_ids": [other],
        }
    asked = {"sandbox_id": before_the_cut, "type": "operation.requested"}
    last = (await eu.get("/v1/events", params=asked)).json()["items"][-1]["data"]
    assert (last["kind"], last["options"]["reason"]) == ("delete", "duplicate")
    assert await create(us, "before") in kept
    cells.cut()
    again = await us.post("/v1/sandboxes", json={}, headers={"Idempotency-Key": "before"})
    refused(again, 503, "unavailable", "eu")


async def test_nothing_of_a_confined_tenant_passes_through_another_region(cells, tenant):
    box = await create(tenant.us, public_ports=[80])
    for cell in cells:
        await cell.store.pool.execute(
            "UPDATE tenants SET regions = '{us}' WHERE id = $1", tenant.id
        )
    for answer in (
        await tenant.eu.get(f"/v1/sandboxes/{box}"),
        await tenant.eu.get(f"/v1/sandboxes/{box}/files?path=a"),
        await tenant.eu.get("/v1/sandboxes?regions=us"),
        await tenant.eu.post("/v1/sandboxes", json={"region": "us"}),
        await tenant.us.post("/v1/sandboxes", json={"region": "eu"}),
        await tenant.eu.get("/", headers={"Host": f"80-{box}.localhost"}),
    ):
        refused(answer, 403, "permission_denied", "eu")
    assert (await tenant.eu.get(f"/sandboxes/{box}")).json()["code"] == 403
    assert (await tenant.eu.get("/v1/sandboxes?regions=all")).json()["items"] == []
    assert (await create(tenant.us, regions=["eu", "us"])).endswith("us")


async def batch(api, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    answer = await api.post("/v1/sandboxes/batch", params=WAIT, json=body, headers=headers)
    return set(succeeded(answer)["result"]["sandbox_ids"])


async def test_a_batch_goes_whole_to_the_first_region_with_room_for_all(cells, tenant):
    async with with_free_slots(cells.us, 5):
        racing = (batch(api, count=3, regions=["us", "eu"]) for api in tenant.api.values())
        made = await asyncio.gather(*racing)
    assert sorted("".join(box[-2:] for box in each) for each in made) == ["eueueu", "ususus"]
    assert all(each.endswith("us") for each in await batch(tenant.eu, count=2, region="us"))


async def test_a_batch_that_is_retried_in_another_region_is_made_once(cells, tenant):
    kept = await batch(tenant.eu, "linked", count=2)
    assert await batch(tenant.us, "linked", count=2) == kept
    cells.cut()
    await batch(tenant.eu, "cut", count=3)
    kept |= await batch(tenant.us, "cut", count=3)
    await cells.heal()
    await until_compared(cells)
    assert await live(tenant) == kept
