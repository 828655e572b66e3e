"""Calls between regions, while the link between them fails."""

from tests.api_fixtures import WAIT, refused, succeeded


async def test_a_region_that_is_cut_off_serves_its_own(cells):
    eu, us = cells.tenant.eu, cells.tenant.us
    made = succeeded(await eu.post("/v1/sandboxes", params=WAIT, json={"region": "us"}))
    path = f"/v1/sandboxes/{made['sandbox_id']}"
    cells.cut()
    refused(await eu.get(path), 503, "unavailable", "us")
    succeeded(await us.post(f"{path}/suspend", params=WAIT))
    await cells.heal()
    assert (await eu.get(path)).json()["state"] == "suspended"
