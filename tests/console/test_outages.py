"""The console against an api that fails, hangs or restarts."""

import os
import signal

from playwright.async_api import expect

from sandlot import Sandbox
from tests.console.conftest import check_layout, link, sign_in, timeline_row


async def test_it_recovers_from_503s_at_load_and_never_calls_stale_data_live(
    page, stack, tenant, client
):
    box = Sandbox.create(client=client, name="steady")
    status = page.get_by_role("status", name="Connection")

    async def unavailable(route):
        await route.fulfill(status=503, body="<h1>A proxy's page</h1>")

    for each in ("console/ui/table.js", "v1/whoami", "v1/sandboxes?*", "v1/events/cursor"):
        await page.route(f"**/{each}", unavailable, times=1)
    await sign_in(page, tenant.api_key)
    await expect(link(page, "steady")).to_be_visible()
    await expect(status).to_have_text("Live")

    # One read fails while the others succeed.
    await page.route("**/v1/sandboxes?*", unavailable)
    await expect(status).to_have_text("Not live")
    await expect(page.get_by_role("alert")).to_contain_text("What you see is from")
    await check_layout(page, "stale")
    await link(page, "steady").click()
    await expect(timeline_row(page, "Create")).to_be_visible()
    await expect(status).to_have_text("Live")

    os.kill(api := stack.pid("api"), signal.SIGSTOP)
    try:
        await expect(status).to_have_text("Not live")
        await expect(page.get_by_role("region", name="Metrics")).to_contain_text("No reading")
    finally:
        os.kill(api, signal.SIGCONT)
    await expect(status).to_have_text("Live")

    stack.kill("api")
    box.run("exit 7")
    await expect(timeline_row(page, "exit 7")).to_have_count(1)
    await expect(timeline_row(page, "Create")).to_have_count(1)
    await expect(status).to_have_text("Live")
