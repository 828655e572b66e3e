"""What a browser needs of the api: a search, history from its end, and a key without a header."""

import json

import pytest
from websockets.asyncio.client import connect

from tests.api_fixtures import refused
from tests.keys.conftest import headers_of, new_key


async def test_a_search_needs_every_word_and_takes_each_literally(api):
    await api.create(name="Nightly-eval", metadata={"team": 'the "red" one'})
    await api.create(name="nightly_job", metadata={"done": "100%"})
    other = await api.create(name="other")

    async def found(*words):
        answer = await api.http.get("/v1/sandboxes", params={"search": words})
        return [each["name"] for each in answer.raise_for_status().json()["items"]]

    assert await found("NIGHT") == ["nightly_job", "Nightly-eval"]
    assert await found("night", '"red"') == await found('"red"', "night") == ["Nightly-eval"]
    assert await found("y_") == await found("%") == await found("done=1") == ["nightly_job"]
    assert await found(other["sandbox_id"][:12], "base") == ["other"]
    assert await found("night", "other") == await found("{0}'\\") == []
    refused(
        await api.http.get("/v1/sandboxes", params={"search": [*"a" * 17]}), 400, "invalid_request"
    )


async def test_pages_from_the_newest_event_are_the_history_reversed(api):
    await api.http.post("/v1/templates/t/builds", json={"dockerfile": "FROM base\nRUN hidden"})
    for _ in range(3):
        await api.create()
    reader = headers_of(await new_key(api, "read"))
    for query in ({}, {"type": "operation.*"}):
        forward = await api.http.get("/v1/events", params=query, headers=reader)
        back, place = [], {}
        while place is not None:
            params = query | place | {"order": "newest", "limit": 2}
            page = (await api.http.get("/v1/events", params=params, headers=reader)).json()
            back += page["items"]
            place = page["next_cursor"] and {"cursor": page["next_cursor"]}
        assert len(back) > 3 and back[::-1] == forward.json()["items"]
        assert "hidden" not in json.dumps(back)
    refused(await api.http.get("/v1/events?order=newest&wait=1"), 400, "invalid_request", "order")


async def test_any_key_learns_whose_it_is(api):
    key, region = await new_key(api, "read", label="wall"), api.backend.store.region
    assert (await api.http.get("/v1/whoami", headers=headers_of(key))).json() == {
        "tenant": f"of-{region}",
        "region": region,
        "key_id": key["id"],
        "label": "wall",
        "scopes": ["read"],
    }


@pytest.mark.parametrize(("scope", "status"), [(None, 401), ("read", 403), ("use", 404)])
async def test_a_websocket_takes_its_key_as_a_subprotocol(api, scope, status):
    key = (await new_key(api, scope))["key"] if scope else "wrong"
    url = f"ws://127.0.0.1:{api.port}/v1/sandboxes/absent/ports/80/tcp"
    async with connect(url, subprotocols=[f"key.{key}", "sandlot"], proxy=None) as socket:
        assert socket.subprotocol == "sandlot"
        assert json.loads(await socket.recv())["status"] == status
