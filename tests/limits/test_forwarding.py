"""Operations and events whose target is not a sandbox, reached through another region's api."""

import uuid

import pytest


@pytest.fixture
async def build(regions):
    """In the far region. It stays queued, since there is no scheduler."""
    _, far = regions
    body = {"dockerfile": "FROM base\nCOPY a a", "upload": "context"}
    answer = await far.http.post(f"/v1/templates/{uuid.uuid4().hex}/builds", json=body)
    operation = answer.raise_for_status().json()
    assert operation["target_id"].startswith("tp") and operation["sandbox_id"] is None
    return operation


async def items(api, path, **filters):
    return (await api.http.get(path, params=filters)).raise_for_status().json()["items"]


async def test_a_list_is_answered_by_the_region_of_its_target(regions, build):
    near, _ = regions
    assert await items(near, "/v1/operations", target_id=build["target_id"]) == [build]
    events = await items(near, "/v1/events", target_id=build["target_id"])
    assert [each["type"] for each in events] == ["template.created", "operation.requested"]
    assert await items(near, "/v1/operations", kind="build") == []


async def test_the_events_of_all_regions_include_a_templates(regions, build):
    events = await items(regions[0], "/v1/events", regions="all", type="template.*")
    assert build["target_id"] in [each["targetid"] for each in events]


async def test_an_upload_is_redirected_and_a_cancel_is_forwarded(regions, build):
    (near, far), path = regions, f"/v1/operations/{build['id']}"
    upload = await near.http.put(f"{path}/upload", content=b"")
    assert upload.status_code == 307 and upload.headers["location"].endswith(f"{path}/upload")
    canceled = (await near.http.post(f"{path}/cancel")).raise_for_status().json()
    assert canceled["state"] == "canceled"
    assert (await far.http.get(path)).json() == canceled
