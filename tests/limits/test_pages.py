"""A page's bytes have a limit, and its cursor loses nothing."""

import asyncio
import json
import os
import sys

import pytest

from sandlot import AsyncClient
from sandlot_api.routes import operations
from sandlot_shared.protocol import wire
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import sandboxes

# Each character takes six bytes in JSON, so these are about 390 KB.
LARGE = {f"k{number}": "\x01" * 1024 for number in range(63)}
COUNT = 24


async def pages_of(api, path, **query):
    pages, cursor = [], None
    while cursor or not pages:
        is_native = path.startswith("/v1/")
        place = {"cursor" if is_native else "nextToken": cursor} if cursor else {}
        answer = (await api.http.get(path, params=query | place)).raise_for_status()
        assert len(answer.content) <= wire.MAX_PAGE_BYTES
        pages.append(answer.json()["items"] if is_native else answer.json())
        cursor = answer.json()["next_cursor"] if is_native else answer.headers.get("x-next-token")
    return pages


def column(pages, field):
    return [each[field] for page in pages for each in page]


@pytest.fixture(scope="module")
async def large(api):
    """The creates of large sandboxes, newest first."""
    made = [await api.create(metadata=LARGE) for _ in range(COUNT)]
    await api.number_events()
    return made[::-1]


async def test_sandboxes(api, large):
    pages = await pages_of(api, "/v1/sandboxes", limit=1000)
    assert len(pages) > 1
    assert column(pages, "id") == column([large], "sandbox_id")


async def test_the_database_sends_no_more_than_a_page(api, large):
    store = api.backend.store
    found = await sandboxes.search(store, api.tenant_id, limit=1000)
    assert found.has_more and 1 < len(found) < COUNT / 2
    scan = await history.scan(store, api.tenant_id, limit=1000, max_bytes=1)
    assert scan.has_more and [each.position for each in scan.events] == [scan.reached.position]


async def test_events_as_pages_and_as_a_stream(api, large):
    whole = (await history.scan(api.backend.store, api.tenant_id, limit=1000)).events
    pages = await pages_of(api, "/v1/events", limit=1000)
    assert len(pages) > 1
    assert column(pages, "id") == [each.id for each in whole]
    async with AsyncClient(api.url, api.key) as client:
        stream = client.events(follow=True)
        assert [(await anext(stream)).id for _ in whole] == column(pages, "id")
        await stream.aclose()


async def test_an_item_larger_than_a_page_comes_alone(api, large, monkeypatch):
    monkeypatch.setattr(wire, "MAX_PAGE_BYTES", 1)
    async with AsyncClient(api.url, api.key) as client:
        assert [each.id for each in await client.operations()] == column([large], "id")
    page = (await api.http.get("/v1/operations")).json()
    assert (len(page["items"]), bool(page["next_cursor"])) == (1, True)


async def test_secrets_and_webhooks(api):
    names = [f"n{number:02}" for number in range(15)]
    for name in names:
        for path, body in (
            ("secrets", {"value": "v"}),
            ("webhooks", {"url": "http://127.0.0.1:1"}),
        ):
            answer = await api.http.put(f"/v1/{path}/{name}", json=body | {"metadata": LARGE})
            assert answer.status_code == 200, answer.text
    for path in ("/v1/secrets", "/secrets", "/v1/webhooks"):
        pages = await pages_of(api, path)
        assert (len(pages), column(pages, "name")) == (2, names)
    async with AsyncClient(api.url, api.key) as client:
        for listed in (await client.secrets.list(), await client.webhooks.list()):
            assert [each.name for each in listed] == names


async def test_the_command_follows_short_pages(api, large):
    listing = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sandlot_cli", "ls", "--json", "--limit", "20"),
        env=os.environ | {"SANDLOT_URL": api.url, "SANDLOT_API_KEY": api.key},
        stdout=asyncio.subprocess.PIPE,
    )
    listed = json.loads((await listing.communicate())[0])
    assert column([listed], "id") == column([large[:20]], "sandbox_id")


async def test_a_delete_of_many_goes_on_by_its_cursor(api, large, monkeypatch):
    monkeypatch.setattr(operations, "MAX_DELETES", 15)
    query = {"metadata": f"k0={LARGE['k0']}"}
    page = (await api.http.delete("/v1/sandboxes", params=query)).json()
    assert len(page["items"]) == 15
    query["cursor"] = page["next_cursor"]
    rest = (await api.http.delete("/v1/sandboxes", params=query)).json()
    assert rest["next_cursor"] is None
    assert column([page["items"], rest["items"]], "sandbox_id") == column([large], "sandbox_id")


async def test_regions_stay_in_order_when_only_one_has_short_pages(regions):
    near, far = regions
    made = []
    for _ in range(14):
        made += [await near.create(), await far.create(metadata=LARGE)]
    for each in regions:
        await each.number_events()
    pages = await pages_of(near, "/v1/sandboxes", regions="all", limit=1000)
    assert len(pages) > 1
    assert column(pages, "id") == column([made[::-1]], "sandbox_id")
    types = ["sandbox.*", "operation.*"]
    pages = await pages_of(near, "/v1/events", regions="all", type=types, limit=1000)
    assert len(pages) > 1
    assert len(set(column(pages, "id"))) == len(column(pages, "id")) == 2 * len(made)
    assert column(pages, "subject")[::2] == column([made], "sandbox_id")
