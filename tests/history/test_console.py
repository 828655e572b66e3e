"""The web console, in headless Chromium. SANDLOT_TEST_SCREENSHOTS names a folder for pictures."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from sandlot import Sandbox

PICTURES = os.environ.get("SANDLOT_TEST_SCREENSHOTS")
SOMETHING_TO_PLOT = """python3 -c '
import time
held = b"x" * 10**8
while time.process_time() < 3: pass'
"""
MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture
async def page(stack):
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requested, errors = await browser.new_page(), [], []
        await page.set_viewport_size({"width": 1320, "height": 720})
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        await page.goto(stack.url)
        yield page
        await browser.close()
    assert not errors and all(each.startswith(f"{stack.url}/") for each in requested)


async def sign_in(page, key):
    await page.get_by_label("API key").fill(key)
    await page.get_by_role("button", name="Sign in").click()


async def picture(page, name):
    if PICTURES:
        await page.screenshot(path=f"{PICTURES}/{name}.png")


async def test_it_shows_what_happens_as_it_happens_and_its_buttons_act(page, tenant, client):
    await sign_in(page, "wrong")
    await expect(page.get_by_role("alert")).to_contain_text("unknown or revoked")
    await picture(page, "sign-in")
    await sign_in(page, tenant.api_key)
    listed, detail = page.locator("#sandboxes"), page.locator("#detail")
    await expect(listed).to_have_text("No sandboxes.")
    await expect(page.locator("#workers")).to_contain_text("1 of 1 ready")

    for number, rest in enumerate((Sandbox.suspend, Sandbox.pause, Sandbox.info), 1):
        rest(Sandbox.create(client=client, name=f"eval-{number}", metadata={"run": "nightly"}))
    network = {"allow": ["allowed.test"]}
    box = Sandbox.create(
        client=client, name="agent", metadata={"task": "fix-tests"}, network=network
    )
    await listed.get_by_role("link", name="agent").click()
    await expect(page.locator("#latency circle")).to_have_count(4)
    await expect(detail.get_by_role("img", name="Memory")).to_be_visible()
    if PICTURES:
        box.run(SOMETHING_TO_PLOT)
    box.run("curl -s https://forbidden.test")
    await expect(page.locator("#timeline")).to_contain_text("host=forbidden.test")
    await detail.get_by_role("button", name="Snapshot").click()
    await expect(detail.get_by_role("button", name="Roll back")).to_be_visible()
    await picture(page, "console")

    for label, state in (("Pause", "paused"), ("Suspend", "suspended"), ("Wake", "running")):
        await detail.get_by_role("button", name=label).click()
        await expect(listed.get_by_role("row", name="agent")).to_contain_text(state)
        assert box.info().state == state
    await detail.get_by_role("button", name="Roll back").click()
    await expect(page.locator("#timeline")).to_contain_text("sandbox.rolled_back")
    await detail.get_by_role("button", name="Fork").click()
    await expect(listed.get_by_role("link")).to_have_count(5)
    await detail.get_by_role("button", name="Delete").click()
    await expect(listed.get_by_role("link", name="agent")).to_have_count(0)
    await page.get_by_label("Filter").fill("nightly")
    await expect(listed.get_by_role("link")).to_have_count(3)
    await page.get_by_role("button", name="Sign out").click()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_text_stays_text_and_the_page_outlives_the_api(page, stack, tenant, client):
    await sign_in(page, tenant.api_key)
    await page.get_by_role("button", name="Create").click()
    await expect(page.locator("#timeline")).to_contain_text("sandbox.created")
    stack.kill("api")
    Sandbox.get(client.sandboxes()[0].id, client=client).update(metadata={MARKUP: MARKUP})
    for place in ("#sandboxes", "#timeline"):
        await expect(page.locator(place)).to_contain_text(f"{MARKUP}={MARKUP}")
    await expect(page.locator("#timeline").get_by_text("sandbox.created")).to_have_count(1)
    assert await page.locator("main img").count() == 0 and await page.title() == "Sandlot"
    await page.set_viewport_size({"width": 420, "height": 1300})
    await page.emulate_media(color_scheme="dark")
    await picture(page, "narrow")
