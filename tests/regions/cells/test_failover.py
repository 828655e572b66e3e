"""The SDK and the CLI with several addresses."""

import asyncio
import os
import sys
from contextlib import aclosing

import pytest

from sandlot import (
    ApiError,
    AsyncClient,
    AsyncSandbox,
    Client,
    ConnectionFailedError,
    RegionUnreachableWarning,
    Sandbox,
)
from sandlot_shared.domain.placement import Quota
from sandlot_shared.store.config import quotas
from tests.bus.conftest import until
from tests.regions.cells.test_creates import live, until_compared
from tests.regions.link import Link


@pytest.fixture
async def to_eu(cells):
    """The client's own way to eu, which can fail while eu is well."""
    async with Link(cells.eu.port).listening() as link:
        link.url = f"http://127.0.0.1:{link.port}"
        yield link


@pytest.fixture
async def client(cells, tenant, to_eu):
    async with AsyncClient([to_eu.url, cells.us.url], tenant.key) as of_both:
        yield of_both


async def test_a_wait_and_a_stream_go_on_at_the_next_address(cells, tenant, client, to_eu):
    await quotas.put(cells.eu.store, tenant.id, Quota(sandboxes=1))
    first = await AsyncSandbox.create(client=client)
    queued = await AsyncSandbox.create(client=client, wait=False)
    waiting = asyncio.create_task(client.wait(queued.creation))
    async with (
        aclosing(queued.events(follow=True)) as own,
        aclosing(client.events(follow=True)) as all,
    ):
        seen = {own: [await anext(own)], all: [await anext(all)]}
        to_eu.cut()
        await first.delete()
        assert (await waiting).state == "succeeded"
        for stream, events in seen.items():
            while (events[-1].operationid, events[-1].type) != (
                queued.creation.id,
                "operation.succeeded",
            ):
                events.append(await anext(stream))
    assert [e.id for e in seen[own]] == [e.id async for e in queued.events()]
    of_eu = [e["id"] for e in (await tenant.eu.get("/v1/events")).json()["items"]]
    followed = [e.id for e in seen[all] if e.source.endswith("/eu")]
    assert followed == of_eu[: len(followed)]


@pytest.mark.parametrize("can_talk", [True, False])
async def test_a_create_whose_answer_is_lost_leaves_one_sandbox(
    cells, tenant, client, to_eu, can_talk
):
    if not can_talk:
        cells.cut()
    to_eu.loses_answers = True
    creating = asyncio.ensure_future(AsyncSandbox.create(client=client))
    await until(lambda: live(tenant))
    to_eu.cut()
    box = await creating
    assert box.id.endswith("eu" if can_talk else "us")
    await cells.heal()
    await until_compared(cells)
    assert await live(tenant) == {box.id}


async def test_a_name_never_means_another_regions_sandbox(cells, tenant, client, to_eu):
    name = "operationsdashboardweb"  # It has the form of an id.
    ours, theirs = [
        await AsyncSandbox.create(client=client, name=name, region=each) for each in ("eu", "us")
    ]
    to_eu.cut()
    assert (await AsyncSandbox.get(name, client=client)).id == ours.id
    assert [each.id for each in await client.sandboxes(name=name)] == [ours.id]
    assert [each.id for each in await client.sandboxes()] == [theirs.id, ours.id]
    # This one has never heard which region its first address is in.
    async with AsyncClient([to_eu.url, cells.us.url], tenant.key, retry_s=0) as unsure:
        assert (await AsyncSandbox.get(ours.id, client=unsure)).id == ours.id
        with pytest.raises(ApiError, match="use whole ids"):
            await AsyncSandbox.get(name, client=unsure)


async def test_the_blocking_sdk_and_the_cli_work_on_while_a_region_is_down(cells, tenant):
    urls = f"{cells.eu.url}, {cells.us.url}"
    environ = os.environ | {"SANDLOT_URL": urls, "SANDLOT_API_KEY": tenant.key}

    async def cli(*arguments):
        argv = [sys.executable, "-m", "sandlot_cli", *arguments]
        process = await asyncio.create_subprocess_exec(*argv, env=environ, stdout=-1)
        return (await process.communicate())[0].decode().strip()

    def with_the_sdk():
        with Client(urls, tenant.key, retry_s=0) as client:
            box = Sandbox.create(
                client=client, name="web", metadata={"job": "1"}, replica_region="us"
            )
            assert box.info().replica_region == "eu"
            box.pause()
            with pytest.raises(ApiError, match="eu is not answering"):
                Sandbox.get("web", client=client)
            with pytest.warns(RegionUnreachableWarning, match="eu"):
                (deleted,) = client.delete_sandboxes(metadata={"job": "1"})
            assert deleted.sandbox_id == box.id and box.id.endswith("us")

    cells.eu.kill("api")
    await asyncio.to_thread(with_the_sdk)
    box_id = await cli("create", "--region", "eu,us", "--replica-region", "us")
    assert (await tenant.us.get(f"/v1/sandboxes/{box_id}")).json()["replica_region"] == "eu"
    assert box_id.endswith("us")
    assert box_id in await cli("ls")
    heading, *rows = (await cli("ls", "--regions", "us")).splitlines()
    assert {row[heading.index("REGION") :].split()[0] for row in rows} == {"us"}


async def test_an_error_names_every_address(tenant):
    urls = ["http://127.0.0.1:1", "http://127.0.0.1:2"]
    async with AsyncClient(urls, tenant.key, retry_s=0) as client:
        with pytest.raises(ConnectionFailedError, match=r":1 .*:2 "):
            await client.regions()


async def test_new_events_of_all_regions_follow_from_one_cursor(client):
    await AsyncSandbox.create(client=client, region="us")
    cursor = await client.event_cursor()
    box = await AsyncSandbox.create(client=client, region="us")
    async with aclosing(client.events(follow=True, cursor=cursor, type="sandbox.requested")) as new:
        assert (await anext(new)).subject == box.id
