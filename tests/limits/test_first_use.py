"""An E2B create from a built-in template that the only worker has yet to build."""

import asyncio

from msgspec.structs import replace

from sandlot_api.e2b import create
from sandlot_shared.domain.placement import Place
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import workers
from tests.store.samples import STATUS


async def test_the_interpreters_first_create_names_the_command_that_prepares_it(api, monkeypatch):
    monkeypatch.setattr(create, "_UNPREPARED_WAIT_S", 15)
    status = replace(STATUS, templates=("base", "science"), prepared_templates=("base",))
    await workers.record_heartbeat(api.backend.store, "w1", status, live=True)
    body = {"templateID": "code-interpreter-v1"}
    creating = asyncio.create_task(api.http.post("/sandboxes", json=body))
    # No scheduler runs here, and a create that stays queued would be refused for lack of room.
    while not (queued := (await api.http.get("/v1/operations")).json()["items"]):
        assert not creating.done()
        await asyncio.sleep(0.1)
    await append(api.backend.store, SANDBOXES, queued[0]["target_id"], Place(queued[0]["id"], "w1"))
    answer = await creating
    assert answer.status_code == 503 and answer.headers["Retry-After"]
    assert "`sandlot template prepare science`" in answer.json()["message"]
    # The create was made, so that a worker begins the build, and was then given up.
    found = await api.http.get("/v1/sandboxes", params={"include_deleted": True})
    (sandbox,) = found.json()["items"]
    assert sandbox["template"] == "science"
    operations = await api.http.get("/v1/operations", params={"target_id": sandbox["id"]})
    assert {each["kind"] for each in operations.json()["items"]} == {"create", "delete"}
