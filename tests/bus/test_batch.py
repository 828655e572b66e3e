"""Many creates as one operation."""

import asyncio
from inspect import signature
from types import SimpleNamespace

import pytest

from sandlot import AsyncClient, AsyncSandbox, BatchFailedError, Client, Sandbox
from sandlot_api.routes import batches
from sandlot_api.usecases import batch_requests
from sandlot_cli.commands import lifecycle
from sandlot_scheduler.controllers import forks
from sandlot_shared.domain.batch import Start
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import BatchOptions, Spec
from sandlot_shared.domain.id_kinds import sibling_id
from sandlot_shared.domain.placement import Quota
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import quotas, tenants
from sandlot_shared.store.log import retention
from sandlot_shared.store.log.append import append
from sandlot_shared.store.log.history import number_committed
from sandlot_shared.store.log.outbox import mark_published
from sandlot_shared.store.projections import metering, operations, queue, sandboxes, writes
from sandlot_shared.store.projections.batches import BATCHES
from sandlot_shared.store.state import variables
from tests.api_fixtures import WAIT, refused, succeeded
from tests.bus.conftest import until
from tests.store.samples import projection_rows

BATCH = "/v1/sandboxes/batch"
LEFT = """
    SELECT (SELECT count(*) FROM sandboxes WHERE state <> 'deleted') + (SELECT count(*) FROM queue)
        + (SELECT count(*) FROM planned_children) + (SELECT count(*) FROM fork_children)
        + (SELECT count(*) FROM sandbox_env)
"""


async def nothing_is_left(store):
    await until(lambda: store.pool.fetchval(f"SELECT ({LEFT}) = 0"))


async def test_a_batch_is_one_operation_that_names_each_sandbox(region, store):
    async with region(tenant_queue_limit=300) as running:
        api, body = running.api, {"count": 250, "env": {"A": "secret"}, "metadata": {"run": "1"}}
        key = {"Idempotency-Key": "once"}
        first, again = await asyncio.gather(
            *(api.post(BATCH, json=body, headers=key, params=WAIT) for _ in range(2))
        )
        batch = succeeded(first)
        assert batch == succeeded(again)
        assert (batch["kind"], batch["sandbox_id"], batch["result"]["errors"]) == (
            "batch",
            None,
            [],
        )
        listed = (await api.get("/v1/sandboxes", params={"limit": 1000})).json()["items"]
        assert sorted(each["id"] for each in listed) == sorted(batch["result"]["sandbox_ids"])
        assert [(e["state"], e["metadata"]) for e in listed] == [("running", {"run": "1"})] * 250
        assert await variables.load_env(store, running.key, listed[0]["id"]) == body["env"]
        of_target = await api.get("/v1/operations", params={"target_id": batch["target_id"]})
        assert of_target.json()["items"] == [batch]
        refused(await api.post(f"/v1/operations/{batch['id']}/cancel"), 409, "wrong_state")
        assert (await api.get("/v1/usage")).json()["sandboxes"] == 250

        stranger = await tenants.issue_key(store, await tenants.ensure_tenant(store, "other"))
        theirs = {"Authorization": f"Bearer {stranger.key}"}
        refused(await api.get(f"/v1/operations/{batch['id']}", headers=theirs), 404, "not_found")
        for wrong, status, code, mentions in (
            ({}, 400, "invalid_request", "count"),
            ({"count": 0}, 400, "invalid_request", "count"),
            ({"count": 1001}, 400, "invalid_request", "count"),
            ({"count": 301}, 422, "unsatisfiable", "300"),
            ({"count": 2, "name": "a"}, 400, "invalid_request", "metadata"),
            ({"count": 2, "volumes": [{"name": "a", "path": "/a"}]}, 400, "invalid_request", "one"),
            ({"count": 2, "region": "nowhere"}, 400, "invalid_request", "region"),
            ({"count": 2, "template": "none"}, 422, "unsatisfiable", "template"),
        ):
            refused(await api.post(BATCH, json=wrong), status, code, mentions)

        namesake = succeeded(await api.post("/v1/sandboxes", json={"name": "batch"}, params=WAIT))
        assert (await api.patch(BATCH, json={"metadata": {"run": "2"}})).is_success
        assert (await api.get(BATCH)).json()["id"] == namesake["sandbox_id"]
        assert (await api.get(f"{BATCH}/links")).is_success
        succeeded(await api.delete(BATCH, params=WAIT))
        gone = await api.delete("/v1/sandboxes", params={"metadata": "run=1", **WAIT})
        assert [each["state"] for each in gone.json()["items"]] == ["succeeded"] * 250
        await nothing_is_left(store)


async def test_a_batch_holds_its_places_and_its_snapshot_and_a_cancel_leaves_nothing(region, store):
    async with region(slots=3, tenant_queue_limit=10) as running:
        api = running.api
        box = succeeded(await api.post("/v1/sandboxes", params=WAIT))["sandbox_id"]
        taken = succeeded(await api.post(f"/v1/sandboxes/{box}/snapshots", params=WAIT))["result"]
        succeeded(await api.delete(f"/v1/sandboxes/{box}", params=WAIT))
        body = {"count": 10, "queue_timeout_s": 3600, "env": {"A": "b"}}
        body["snapshot_id"] = taken["snapshot_id"]
        batch = (await api.post(BATCH, json=body)).json()
        succeeded(await api.delete(f"/v1/snapshots/{taken['snapshot_id']}", params=WAIT))
        three_run = "SELECT count(*) = 3 FROM sandboxes WHERE state = 'running'"
        await until(lambda: store.pool.fetchval(three_run))
        assert await queue.count_waiting(store) == 7
        refused(await api.post(BATCH, json={"count": 4}), 429, "too_many", "the limit is 10")
        live = await projection_rows(store.pool)
        await writes.rebuild(store)
        assert await projection_rows(store.pool) == live

        canceled = await api.post(f"/v1/operations/{batch['id']}/cancel")
        assert canceled.json()["state"] == "canceled"
        await nothing_is_left(store)
        assert await store.pool.fetchval("SELECT count(*) FROM layer_uses") == 0


async def test_the_sdk_and_the_cli_name_what_runs_and_what_failed(
    region, store, monkeypatch, capsys
):
    async with region() as running:
        url, key = str(running.api.base_url), running.api.headers["X-API-Key"]
        await quotas.put(store, running.tenant_id, Quota(sandboxes=3))
        with Client(url, key) as client:
            boxes = await asyncio.to_thread(Sandbox.create_batch, 2, client=client)
            with pytest.raises(BatchFailedError, match="1 of 2") as raised:
                await asyncio.to_thread(Sandbox.create_batch, 2, client=client, queue_timeout_s=0)
        assert [type(each) for each in (*boxes, *raised.value.sandboxes)] == [Sandbox] * 3
        assert [each.code for each in raised.value.errors] == ["quota_exceeded"]

        await quotas.put(store, running.tenant_id, Quota(sandboxes=5))
        monkeypatch.setenv("SANDLOT_URL", url)
        monkeypatch.setenv("SANDLOT_API_KEY", key)
        monkeypatch.setattr(lifecycle, "on_interrupt", lambda _: None)
        hasty = lifecycle.NewSandbox(queue_timeout=0)
        capsys.readouterr()
        assert await asyncio.to_thread(lifecycle.create, new=hasty, count=3) == 1
        printed = capsys.readouterr()
        assert printed.err.count("quota_exceeded") == 1
        made = [line for line in printed.out.splitlines() if line.startswith("sb")]
        assert [(await sandboxes.load(store, each)).state for each in made] == ["running"] * 2

        async with AsyncClient(url, key) as client:
            waiting = asyncio.create_task(AsyncSandbox.create_batch(4, client=client))
            await until(lambda: queue.count_waiting(store))
            waiting.cancel()
            await asyncio.wait([waiting])
            newest = (await running.api.get("/v1/operations?kind=batch")).json()["items"][0]
            assert newest["state"] == "canceled"


def test_a_sandbox_called_batch_takes_the_parameters_of_any_other():
    for namesake, usual in (
        (batches.get_namesake, batches.get_sandbox),
        (batches.update_namesake, batches.update_sandbox),
        (batches.delete_namesake, batches.delete_sandbox),
    ):
        assert {"sandbox", *signature(namesake.fn).parameters} == {*signature(usual.fn).parameters}


class Crash(BaseException):
    pass


async def started(store, count):
    children = tuple(new_id(Kind.SANDBOX, store.region) for _ in range(count))
    options = BatchOptions(children=children, child_spec=Spec(template="base", queue_timeout_s=60))
    batch_id = new_id(Kind.BATCH, store.region)
    start = Start(batch_id, "tn", sibling_id(Kind.OPERATION, batch_id), None, options)
    await append(store, BATCHES, start.batch_id, start)
    return start


def forker(store):
    async def step(target_id, command):
        return bool((await append(store, BATCHES, target_id, command)).events)

    return forks.Forker(store, step, keys.new_key())


async def test_another_scheduler_creates_the_rest_after_a_crash_and_none_twice(store, monkeypatch):
    def crash(_):
        raise Crash

    start = await started(store, 5)
    with monkeypatch.context() as patch:
        patch.setattr(forks, "_AT_ONCE", 2)
        patch.setattr(forks, "crash_point", crash)
        with pytest.raises(Crash):
            await forker(store).advance()
    assert await queue.count_waiting(store) == 2

    async def all_wait():
        await forker(store).advance()
        return await queue.count_waiting(store) == 5

    await until(all_wait)
    found = await sandboxes.search(store, "tn", limit=10)
    assert {(each.id, each.version) for each in found} == {(e, 2) for e in start.options.children}


async def test_a_refused_child_fails_the_batch_whose_history_expires_only_after_its_end(
    store, monkeypatch
):
    async def refusing_one(store, aggregate, target_id, command, **more):
        if target_id == start.options.children[1]:
            raise RequestError(Code.WRONG_STATE, "not this one")
        return await append(store, aggregate, target_id, command, **more)

    async def batches_after_retention():
        await number_committed(store)
        await mark_published(store, 2**40)
        await metering.catch_up(store, "tn")
        await retention.remove_old(store, 0)
        return await store.pool.fetchval("SELECT count(*) FROM batches")

    start = await started(store, 3)
    assert await batches_after_retention() == 1
    monkeypatch.setattr(forks, "append", refusing_one)
    await forker(store).advance()
    ended = await operations.load(store, "tn", start.operation_id)
    assert (ended.state, ended.error.message) == ("failed", "not this one")
    assert await store.pool.fetchval(LEFT) == 0
    assert await batches_after_retention() == 0


async def test_a_delete_by_metadata_leaves_none_of_a_batch_that_is_still_creating(
    region, store, monkeypatch
):
    async with region(services=("api",)) as running:
        api, body = running.api, {"count": 5, "metadata": {"run": "1", "of": "ann"}}
        assert (await api.post(BATCH, json=body)).status_code == 202

        monkeypatch.setattr(batch_requests, "_CREATED_WITHIN_S", 0)
        owner, stranger = (
            SimpleNamespace(store=store, tenant_id=each) for each in (running.tenant_id, "tn")
        )
        await batch_requests.until_created(stranger, {"run": "1"})
        await batch_requests.until_created(owner, {"run": "2"})
        with pytest.raises(RequestError, match="cancel it"):
            await batch_requests.until_created(owner, {"run": "1"})

        deleting = asyncio.create_task(api.delete("/v1/sandboxes", params={"metadata": "run=1"}))
        await asyncio.wait([deleting], timeout=0.5)
        await forker(store).advance()
        assert len((await deleting).json()["items"]) == 5
