"""The list of sandboxes, and the form for a new one."""

import asyncio
import re

from playwright.async_api import expect

from sandlot import Sandbox
from tests.console.conftest import (
    MARKUP,
    PHONE,
    button,
    check_layout,
    form_error,
    link,
    sign_in,
    state,
)

LONG_NAME = "long-running-job-" + "x" * 46


async def test_the_list_filters_and_keeps_the_keyboards_focus(page, tenant, client):
    await sign_in(page, "wrong")
    await expect(form_error(page)).to_contain_text("unknown, revoked or expired")
    await check_layout(page, "sign-in")
    await sign_in(page, f"export SANDLOT_API_KEY={tenant.api_key}")
    await expect(page.get_by_role("main")).to_contain_text("No sandboxes.")

    Sandbox.create(
        client=client, name=LONG_NAME, metadata={"run": "nightly", MARKUP: MARKUP}
    ).pause()
    box = Sandbox.create(client=client, name="agent", metadata={"run": "nightly", "task": "a b"})
    table = page.get_by_role("table", name="Sandboxes")
    names = table.get_by_role("link")
    await expect(names).to_have_text(["agent", LONG_NAME])
    await expect(table).to_contain_text(f"{MARKUP}={MARKUP}")
    await expect(table.get_by_role("columnheader", name="Created")).to_be_in_viewport(ratio=1)
    assert await page.locator("main img").count() == 0
    await check_layout(page, "sandboxes")

    await page.keyboard.press("/")
    await expect(page.get_by_label("Filter")).to_be_focused()
    for text, found in (
        ("running", ["agent"]),
        ('"running"', [LONG_NAME]),
        ("nightly AGENT", ["agent"]),
        ("JOB nightly", [LONG_NAME]),
        ('task="a b"', ["agent"]),
        ("run=night", []),
        ("paused run=nightly running", ["agent", LONG_NAME]),
        ("nightly paused", [LONG_NAME]),
    ):
        await page.get_by_label("Filter").fill(text)
        await expect(names).to_have_text(found)
    await page.reload()
    await expect(page.get_by_label("Filter")).to_have_value("nightly paused")
    await expect(names).to_have_text([LONG_NAME])

    await link(page, "Current").click()
    await link(table, "agent").focus()
    box.update(metadata={"run": "nightly", "changed": "yes"})
    Sandbox.create(client=client, name="newest", metadata={"run": "nightly"})
    await expect(names).to_have_count(3)
    await expect(table).to_contain_text("changed=yes")
    await page.set_viewport_size(PHONE)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("heading", name="agent")).to_be_in_viewport()
    await expect(page.get_by_role("main")).to_be_focused()
    await button(page, "Sign out").click()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_a_long_list_comes_in_pages_and_the_filter_reaches_all_of_it(page, tenant, api):
    # These wait for a worker, or are deleted before they get one.
    for number in range(55):
        body = {"name": f"job-{number}", "metadata": {"run": "big"}, "memory_mib": 2048}
        api.delete(f"/v1/sandboxes/{api.post('/v1/sandboxes', json=body).json()['sandbox_id']}")
    api.delete("/v1/sandboxes?metadata=run=big&wait=300")
    await sign_in(page, tenant.api_key, "#job-0")
    await link(page, "Look among the deleted ones").click()
    names = page.get_by_role("table").get_by_role("link")
    await expect(names).to_have_text(["job-0"])
    await page.get_by_label("Filter").fill("deleted")
    await expect(names).to_have_count(50)
    await link(page, "Next page").click()
    await expect(names).to_have_text([f"job-{number}" for number in range(4, -1, -1)])


async def test_a_double_click_or_a_lost_answer_creates_one_sandbox(page, tenant, client):
    await sign_in(page, tenant.api_key)
    await link(page, "New sandbox").click()
    await page.get_by_label("Network").select_option("allowlist")
    await page.get_by_label("Allowed hosts").fill("a.test\n\n*.b.test\n")
    await page.get_by_label("Record").select_option("yes")
    await page.get_by_text("Timers, variables and metadata").click()
    await page.get_by_label("Metadata").fill("team=a=b")
    await page.get_by_label("Variables").fill("A=1\nsecret-without-a-name")
    await button(page, "Create").click()
    await expect(form_error(page)).to_have_text("Variables: line 2 is not of the form KEY=VALUE.")
    await expect(page.get_by_label("Variables")).to_be_focused()
    await page.get_by_label("Variables").fill("A=1")
    await check_layout(page, "create")

    sent, may_fail = [], asyncio.Event()

    async def lose_the_answer(route):
        sent.append(await route.fetch())
        await may_fail.wait()
        await route.abort()

    await page.route("**/v1/sandboxes", lose_the_answer)
    await button(page, "Create").dblclick()
    await page.keyboard.press("Enter")
    may_fail.set()
    await expect(form_error(page)).to_contain_text("not answering")
    await page.unroute_all()
    await button(page, "Create").dblclick()
    await expect(state(page)).to_have_text("running")
    (made,) = client.sandboxes()
    assert len(sent) == 1 and page.url.endswith(made.id)
    assert (made.metadata, made.env_names, made.record) == ({"team": "a=b"}, ["A"], True)
    assert sorted(made.network["allow"]) == ["*.b.test", "a.test"]
    await link(page, "Details").click()
    await expect(page.get_by_role("main")).to_contain_text(re.compile(r"Metadata\s*team=a=b"))
    await check_layout(page, "details")
