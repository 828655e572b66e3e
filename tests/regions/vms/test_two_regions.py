"""Two regions from `sandlot up --regions`."""

import json
import warnings
from contextlib import closing
from itertools import islice

import httpx
import pytest

from sandlot import ApiError, Client, RegionUnreachableWarning, Sandbox
from sandlot_cli.stack.state.runtime import Runtime
from tests.api_fixtures import Api, refused
from tests.chaos.hosts import frozen
from tests.stacks import Stack, eventually
from tests.support import DIRECT


def test_one_api_serves_a_sandbox_of_another_region(stack, client, api):
    with Sandbox.create(client=client, region="us", env={"SECRET": "sealed-on-the-link"}) as box:
        assert api.info(box.id)["region"] == "us" and box.id.endswith("us")
        assert (
            api.output(box.id, "head -c 1000000 /dev/zero | tr '\\0' a | tee /dev/stderr")[:2]
            == "aa"
        )
        box.files.write("server/index.html", "from afar")
        assert box.files.read("server/index.html") == b"from afar"
        box.suspend()
        assert box.run("echo $SECRET").stdout == "sealed-on-the-link\n"
        box.start("python3 -m http.server -d server 8000")
        with box.forward(8000) as forwarding:
            fetch = eventually(httpx.get)
            assert fetch(f"http://127.0.0.1:{forwarding.port}", **DIRECT).text == "from afar"
        assert "sandbox.suspended" in [each.type for each in box.events()]
    refused(api.begin_create(region="mars"), 400, "invalid_request", "eu, us")


def test_a_snapshot_is_copied_and_starts_there_without_its_original(stack, client):
    with Sandbox.create(client=client) as box:
        box.run("echo first > /dev/shm/note; sleep 999 &> /dev/null &")
        box.suspend()
        box.run("echo second >> /dev/shm/note")
        original = box.snapshot()
    copy_id = stack.cli("snapshot", "copy", original.id, "us", "--name", "copied").stdout.strip()
    client.delete_snapshot(original)
    with Sandbox.create(client=client, snapshot_id=copy_id) as there:
        assert there.id.endswith("us")
        there.suspend()
        assert there.run("cat /dev/shm/note; pgrep -c sleep").stdout == "first\nsecond\n1\n"


def test_a_template_runs_in_another_region_until_its_tenant_is_confined(stack, client):
    with Sandbox.create(client=client) as box:
        box.run("echo built > /dev/shm/note")
        client.templates.build("travels", sandbox_id=box.id)
    with Sandbox.create(client=client, template="travels", region="us") as there:
        assert there.run("cat /dev/shm/note").stdout == "built\n"
    assert stack.cli("admin", "tenant", "regions", "default", "eu").stdout.split()[-1] == "eu"
    try:

        @eventually
        def is_refused_in_us():
            with Client(**vars(stack.us)) as outside:
                assert outside.templates.list() == []
                with pytest.raises(ApiError, match="confined to eu"):
                    outside.secrets.put("token", "value")

        is_refused_in_us()
    finally:
        stack.cli("admin", "tenant", "regions", "default", "all")
    with Client(**vars(stack.us)) as inside:

        @eventually
        def is_back_in_us():
            assert inside.templates.list()

        is_back_in_us()
        inside.templates.delete("travels")


def test_a_key_of_one_region_is_revoked_in_another(stack):
    issued = json.loads(stack.cli("admin", "key", "create", "default", "--json").stdout)

    @eventually
    def answers(status):
        headers = {"Authorization": f"Bearer {issued['key']}"}
        answer = httpx.get(f"{stack.us.url}/v1/sandboxes", headers=headers, **DIRECT)
        assert answer.status_code == status

    answers(200)
    stack.cli("admin", "key", "revoke", issued["id"], "--data-dir", stack.us_dir)
    answers(401)


def test_a_region_that_is_cut_off_serves_its_own_and_the_view_catches_up(stack, client, api):
    with Api(stack.us) as us, closing(client.events(follow=True, regions="all")) as live:
        us.mark, label = api.mark, {"metadata": f"test={api.mark}", "regions": "all"}
        made = [each.create() for each in (api, us, api)]
        listed, cursor = [], None
        for _ in made:
            page = api.get("/v1/sandboxes", params={**label, "limit": 1, "cursor": cursor or ""})
            listed, cursor = [*listed, page.json()["items"][0]["id"]], page.json()["next_cursor"]
        assert (listed, cursor) == (made[::-1], None)
        seen = [next(live)]

        (hub,) = (e for e in Runtime(stack.data_dir).roster().processes if e.name == "nats")
        with frozen([hub.pid]):
            page = us.get("/v1/sandboxes", params=label).json()
            assert (len(page["items"]), page["unreachable_regions"]) == (1, ["eu"])
            with (
                pytest.warns(RegionUnreachableWarning, match="eu"),
                Client(**vars(stack.us)) as there,
            ):
                there.sandboxes(regions="all")
            refused(us.get(f"/v1/sandboxes/{made[0]}"), 503, "unavailable", "eu")
            us.do("suspend", made[1])
            assert us.output(us.create(), "echo alive") == "alive"
            last = us.do("pause", us.create())["id"]

        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            for event in live:
                seen.append(event)
                if (event.operationid, event.type) == (last, "operation.succeeded"):
                    break
        assert "us" in [getattr(each.message, "region", None) for each in warned]
        from_us = [each.id for each in seen if each.source.endswith("/us")]
        assert from_us == [each["id"] for each in us.history()][: len(from_us)]
        resumed = islice(client.events(regions="all", cursor=seen[5].cursor), 10_000)
        assert {e.id for e in seen} - {e.id for e in resumed} == {e.id for e in seen[:6]}


@pytest.mark.parametrize("names", ["eu", "eu,eu", "eu,US", "eu,all"])
def test_bad_names_start_nothing(names):
    with Stack() as unborn:
        refusal = unborn.cli(
            "up", "-d", "--regions", names, "--data-dir", unborn.data_dir, check=False
        )
        assert "--regions" in refusal.stderr and not unborn.data_dir.exists()
