"""Volumes through the SDK, with a simulated worker."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from sandlot import AsyncClient, AsyncSandbox, ConflictError, NotFoundError
from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.placement import Quota
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.store.config import quotas, tenants
from sandlot_shared.store.log import retention
from sandlot_shared.store.projections import layers, sandboxes, volumes, writes
from sandlot_shared.store.state import backups, workers
from tests.api_fixtures import refused
from tests.bus.conftest import until
from tests.store.samples import STATUS
from tests.stored.histories import mounted_volume


def mount(name, path="/data", read_only=False):
    return [{"name": name, "path": path, "read_only": read_only}]


async def test_volumes_from_their_create_to_the_end_of_their_history(region, store):
    """One test, since a region takes seconds to start."""
    async with region() as running:
        url, key = str(running.api.base_url), running.api.headers["X-API-Key"]
        async with AsyncClient(url, key) as client:
            await bad_requests_are_refused(running, client, store)
            await one_of_many_writers_wins(client)
            await readers_start_while_the_writer_commits(client)
            await copies_and_rollbacks(client)
            await the_quota_holds_against_races(running, client, store)
            await a_rebuild_and_a_backup_know_them(store)
            await nothing_stays_after_the_deletes(client, store)


async def bad_requests_are_refused(running, client, store):
    api = running.api
    await client.volumes.create("data", size_mib=64)
    await client.volumes.create("huge", size_mib=1024**2)
    for body, *problem in (
        ({"name": "data"}, 409, "name_taken", "data"),
        ({"name": "a@b"}, 400, "invalid_request", "name"),
        ({"name": "b", "from": "none"}, 404, "not_found", "none"),
        ({"name": "b", "from": "data", "size_mib": 32}, 400, "invalid_request", "at least"),
    ):
        refused(await api.post("/v1/volumes", json=body), *problem)
    for path in ("data", "/", "//etc/", "/proc/x", "/a/../etc", "/a\n", "/" + "é" * 200):
        answer = await api.post("/v1/sandboxes", json={"volumes": mount("data", path)})
        refused(answer, 400, "invalid_request", "volumes")
    for mounts, *problem in (
        (mount("data") + mount("data", "/b", True), 400, "invalid_request", "twice"),
        (mount("data") + mount("huge", "/data/b"), 400, "invalid_request", "overlaps"),
        (mount("huge"), 422, "unsatisfiable", "writable ones count"),
    ):
        refused(await api.post("/v1/sandboxes", json={"volumes": mounts}), *problem)
    await client.volumes.delete("huge")

    key = (await tenants.issue_key(store, await tenants.ensure_tenant(store, "beta"))).key
    async with AsyncClient(client.url, key) as stranger:
        assert await stranger.volumes.list() == []
        with pytest.raises(NotFoundError):
            theirs = await client.volumes.get("data")
            await AsyncSandbox.create(volumes=mount(theirs.id, read_only=True), client=stranger)


async def one_of_many_writers_wins(client):
    creates = (
        AsyncSandbox.create(name=f"w{n}", volumes=mount("data"), client=client) for n in range(8)
    )
    outcomes = await asyncio.gather(*creates, return_exceptions=True)
    (writer,) = (each for each in outcomes if isinstance(each, AsyncSandbox))
    name = (await client.volumes.get("data")).writer_name
    assert sum(isinstance(e, ConflictError) and f"{name} (" in e.message for e in outcomes) == 7
    assert len(await client.sandboxes(include_deleted=True)) == 1
    await writer.delete()
    after = await client.volumes.get("data")
    assert (after.version, after.writer_id) == (1, None)


async def readers_start_while_the_writer_commits(client):
    async with await AsyncSandbox.create(volumes=mount("data"), client=client):
        reading = mount("data", read_only=True)
        commits = asyncio.gather(*(client.volumes.commit("data") for _ in range(5)))
        readers = [await AsyncSandbox.create(volumes=reading, client=client) for _ in range(5)]
        assert sorted(each.result["version"] for each in await commits) == [2, 3, 4, 5, 6]
        seen = [(await each.info()).volumes[0].version for each in readers]
        assert seen == sorted(seen)


async def copies_and_rollbacks(client):
    await client.volumes.create("work", source="data")
    box = await AsyncSandbox.create(volumes=mount("work", "/work/"), client=client)
    snapshot = await box.snapshot()
    assert [(each.path, each.version) for each in snapshot.volumes] == [("/work", 1)]
    started = await AsyncSandbox.create(snapshot_id=snapshot.id, client=client)
    for child in (started, *await box.fork(2)):
        copy = await client.volumes.get(f"work@{child.id}")
        assert copy.deleted_with == copy.writer_id == child.id
        await child.delete()
        with pytest.raises(NotFoundError):
            await client.volumes.get(copy)
    rollback = await box.rollback(snapshot)
    (kept,) = rollback.result["kept_volumes"]
    await client.volumes.create("rescued", source=kept)
    assert (await client.volumes.get("work")).version == 3
    await box.delete(commit=False)
    assert (await client.volumes.get("work")).version == 3


async def the_quota_holds_against_races(running, client, store):
    used = sum(each.size_mib for each in await client.volumes.list())
    await quotas.put(store, running.tenant_id, Quota(volume_mib=used + 100))
    bodies = [{"name": f"q{n}", "size_mib": 64} for n in range(6)]
    answers = await asyncio.gather(*(running.api.post("/v1/volumes", json=e) for e in bodies))
    assert sorted(each.status_code for each in answers) == [202, *[429] * 5]
    box = await AsyncSandbox.create(volumes=mount("data"), client=client)
    refused(await running.api.post(f"/v1/sandboxes/{box.id}/fork"), 429, "too_many", "volume_mib")


async def a_rebuild_and_a_backup_know_them(store):
    async def rows():
        queries = ("TABLE volumes ORDER BY id", "TABLE layer_uses ORDER BY layer_id, holder_id")
        return [await store.pool.fetch(each) for each in queries]

    before = await rows()
    await writes.rebuild(store)
    assert await rows() == before
    heads = {volumes.decode(row["document"]).volume.layer for row in before[0] if row["name"]}
    protected = {each.id for each in (await backups.layers_in_use(store.pool)).of_tenants}
    assert {each.id for each in heads if each} <= protected


async def nothing_stays_after_the_deletes(client, store):
    for info in await client.sandboxes():
        await (await AsyncSandbox.get(info.id, client=client)).delete()
    for snapshot in await client.snapshots():
        await client.delete_snapshot(snapshot)
    for volume in await client.volumes.list():
        await client.volumes.delete(volume)
    assert not await store.pool.fetch("TABLE layer_uses")
    garbage = await layers.next_garbage(store, timedelta(0))
    assert any(each.family.startswith("vl") and each.dead and not each.live for each in garbage)

    async def is_removed():
        await client.usage()
        await retention.remove_old(store, 0)
        return not await store.pool.fetch("TABLE volumes")

    await until(is_removed)


async def test_a_crashed_writer_is_found_once_its_worker_is_lost(store):
    tenant_id = await tenants.ensure_tenant(store, "acme")
    await workers.record_heartbeat(store, "w1", STATUS, live=True)
    writer = await mounted_volume(store, tenant_id)
    await writer.report(phase=Phase.STOPPED, failure=Failure(Cause.GUEST_PANIC, ""))
    assert await sandboxes.failed_writers_on_lost_workers(store) == []
    await store.pool.execute("UPDATE workers SET lost = true")
    assert await sandboxes.failed_writers_on_lost_workers(store) == [writer.state]
    await store.pool.execute("DELETE FROM workers")
    assert await sandboxes.failed_writers_on_lost_workers(store) == [writer.state]
    is_lost = workers.is_lost("w1", datetime.now(UTC))
    await writer.apply(Lose("w1", writer.next_id()), guards=[is_lost])
    assert (await volumes.resolve(store, tenant_id, "data")).writer is None
