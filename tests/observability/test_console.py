"""The web console, in headless Chromium. SANDLOT_TEST_SCREENSHOTS names a folder for pictures."""

import os
import re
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


async def test_a_rollback_goes_to_the_chosen_snapshot_or_nowhere(page, tenant, client):
    box, questions = Sandbox.create(client=client), []
    page.on("dialog", lambda dialog: questions.append(dialog.message))
    box.files.write("note", "older")
    older = box.snapshot("older")
    box.files.write("note", "newer")
    await page.evaluate(f"location.hash = '{box.id}'")
    await sign_in(page, tenant.api_key)
    chooser = page.get_by_label("Snapshot to go back to")
    await page.get_by_role("button", name="Snapshot").click()
    await expect(chooser.get_by_role("option")).to_have_count(2)
    await chooser.select_option(older.id)
    await page.get_by_role("button", name="Pause").click()
    await expect(page.get_by_role("button", name="Wake")).to_be_enabled()
    box.snapshot("newest")
    await expect(chooser.get_by_role("option")).to_have_count(3)
    await page.get_by_role("button", name="Roll back").click()
    await expect(page.locator("#timeline")).to_contain_text("sandbox.rolled_back")
    (question,) = questions
    assert f"older ({older.id})" in question
    assert box.files.read_text("note") == "older"

    client.delete_snapshot(older)
    await expect(chooser).to_contain_text("is gone")
    await page.get_by_role("button", name="Roll back").click()
    await expect(page.get_by_role("alert")).to_contain_text("Choose another")
    assert len(questions) == len(client.operations(kind="rollback")) == 1


async def test_a_page_that_was_opened_by_name_stays_with_that_sandbox(page, tenant, client):
    first = Sandbox.create(client=client, name="reused")
    await page.evaluate("location.hash = 'reused'")
    await sign_in(page, tenant.api_key)
    detail = page.locator("#detail")
    await expect(detail).to_contain_text(first.id)
    assert page.url.endswith(f"#{first.id}")
    # The page hears nothing more, so its button stays enabled.
    await page.route(f"**/v1/sandboxes/{first.id}", lambda route: route.abort())
    first.delete()
    second = Sandbox.create(client=client, name="reused")
    async with page.expect_response(lambda answer: answer.request.method == "DELETE"):
        await detail.get_by_role("button", name="Delete").click()
    assert second.info().state == "running"
    await page.unroute_all()
    await page.reload()
    await expect(detail).to_contain_text(first.id)
    await expect(detail.get_by_role("button", name="Delete")).to_be_disabled()


async def test_it_says_why_a_host_has_paused_a_sandbox(page, tenant, client):
    box = Sandbox.create(client=client, name="writer")
    box.snapshot("before")
    box.pause()
    reason = {"cause": "host_disk_full", "message": f"its worker's disk is nearly full {MARKUP}"}

    async def with_reason(route):
        answer = await (await route.fetch()).json()
        for each in answer.get("items", [answer]):
            each |= reason
        await route.fulfill(json=answer)

    await page.route(re.compile(rf"/v1/sandboxes(\?.*|/{box.id})$"), with_reason)
    await sign_in(page, tenant.api_key)
    await expect(page.locator("#sandboxes")).to_contain_text("paused (host_disk_full)")
    await page.get_by_role("link", name="writer").click()
    await expect(page.locator("#reason")).to_have_text(": ".join(reason.values()))
    await picture(page, "paused-by-its-host")
    await page.unroute_all(behavior="ignoreErrors")


async def test_a_read_key_can_watch_and_is_told_what_it_lacks(page, client):
    Sandbox.create(client=client, name="watched")
    await sign_in(page, (key := client.keys.create(scopes=["read"])).key)
    await page.locator("#sandboxes").get_by_role("link", name="watched").click()
    await expect(page.locator("#timeline")).to_contain_text("sandbox.created")
    await expect(page.locator("#detail").get_by_role("img", name="Memory")).to_be_visible()
    await page.get_by_role("button", name="Pause").click()
    await expect(page.get_by_role("alert")).to_contain_text("needs a key with the scope use")
    client.keys.revoke(key.id)
    await expect(page.get_by_label("API key")).to_be_visible()
