"""An E2B create from a built-in template that the only worker has yet to build."""

from msgspec.structs import replace

from sandlot_shared.store.state import workers
from tests.store.samples import STATUS


async def test_the_interpreters_first_create_names_the_command_that_prepares_it(api):
    status = replace(STATUS, templates=("base", "science"), prepared_templates=("base",))
    await workers.record_heartbeat(api.backend.store, "w1", status, live=True)
    answer = await api.http.post("/sandboxes", json={"templateID": "code-interpreter-v1"})
    assert answer.status_code == 503 and answer.headers["Retry-After"]
    assert "`sandlot template prepare science`" in answer.json()["message"]
    # The create was made, so that a worker begins the build, and was then given up.
    found = await api.http.get("/v1/sandboxes", params={"include_deleted": True})
    (sandbox,) = found.json()["items"]
    assert sandbox["template"] == "science"
    operations = await api.http.get("/v1/operations", params={"target_id": sandbox["id"]})
    assert {each["kind"] for each in operations.json()["items"]} == {"create", "delete"}
