"""The console of one region, on a sandbox that is in another."""

import shutil

from playwright.async_api import async_playwright, expect

from tests.console.conftest import button, sign_in, state, timeline_row
from tests.regions.cells.test_moves import create, operate

# The cells are not in a namespace of their own, so the browser can resolve no other address.
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


async def test_a_sandboxs_page_opens_in_any_region_and_follows_its_moves(cells, tenant):
    box = await create(tenant.us)
    expect.set_options(timeout=90_000)
    async with async_playwright() as playwright:
        program = shutil.which("chromium")
        browser = await playwright.chromium.launch(executable_path=program, args=[ONLY_LOOPBACK])
        page = await browser.new_page(base_url=cells.eu.url)
        page.set_default_timeout(90_000)
        await sign_in(page, tenant.key, f"#/sandboxes/{box}")
        await expect(timeline_row(page, "Create")).to_be_visible()
        await button(page, "Pause").click()
        await expect(state(page)).to_have_text("paused", ignore_case=True)
        await expect(timeline_row(page, "Pause")).to_be_visible()
        for region in "eu", "us":
            await operate(tenant.eu, f"/sandboxes/{box}/move", region=region)
            await expect(timeline_row(page, f"Arrived in {region}")).to_be_visible()
        await expect(timeline_row(page, "Create")).to_have_count(1)
        await browser.close()
