"""A sandbox's page: its operations and its timeline."""

import re

from playwright.async_api import expect

from sandlot import Sandbox
from tests.console.conftest import (
    MARKUP,
    PHONE,
    SLOTS,
    button,
    check_layout,
    confirm,
    link,
    sign_in,
    state,
    timeline_row,
)


async def test_the_timeline_marks_failures_and_outlasts_the_sandbox(page, tenant, client):
    box = Sandbox.create(client=client, name="agent", record=True, network={"allow": ["a.test"]})
    await sign_in(page, tenant.api_key, "#agent")
    await expect(page.get_by_role("region", name="Metrics")).to_contain_text("MiB")
    box.run("echo passed")
    box.run("getent hosts forbidden.test")
    failing = f"printf '\\033[31m%s\\033[0m 1%%\\r100%%\\n' x; echo '{MARKUP}' >&2; exit 3 #\u202e"
    box.run(failing)
    failed = timeline_row(page, "exit 3 #\\u202e")
    await expect(failed.get_by_role("img", name="Failed")).to_be_visible()
    await expect(timeline_row(page, "echo passed").get_by_role("img")).to_have_count(0)
    await expect(timeline_row(page, "Connect to forbidden.test").first).to_contain_text("denied")
    await failed.locator("summary").press("Enter")
    await expect(failed.get_by_role("region", name="stdout")).to_have_text("100%")

    for label, reached in (("Pause", "paused"), ("Suspend", "suspended")):
        await button(page, label).press("Enter")
        await expect(state(page)).to_have_text(reached)
        await expect(button(page, label)).to_be_focused()
        await expect(page.get_by_role("region", name="Metrics")).to_have_count(0)
    await expect(timeline_row(page, "Suspend")).to_contain_text("stored")
    await expect(failed.get_by_role("region", name="stderr")).to_have_text(MARKUP)
    await check_layout(page, "timeline")

    for tab, text in (("Terminal", "Wake it and start"), ("Files", "only while it runs")):
        await link(page, tab).click()
        await expect(page.get_by_role("main")).to_contain_text(text)
    await button(page, "Delete").click()
    await confirm(page, "Delete")
    await expect(state(page)).to_have_text("deleted")
    assert client.operations(kind="wake") == []

    await page.goto(f"/#{box.id}")
    await page.reload()
    await button(page, "Failures").click()
    await expect(timeline_row(page, "")).to_have_count(2)
    await failed.locator("summary").click()
    await expect(failed.get_by_role("region", name="stderr")).to_have_text(MARKUP)
    assert await page.locator("main img").count() == 0


async def test_a_fork_has_a_row_for_a_command_that_came_with_it(page, tenant, client):
    box = Sandbox.create(client=client, record=True)
    command = box.start("read word; echo $word; exit 5", stdin=True)
    (child,) = box.fork()
    await sign_in(page, tenant.api_key, f"#{child.id}")
    row = timeline_row(page, "read word")
    await expect(row).to_contain_text("running")
    child.command(command.id).write("forked\n")
    await expect(row.get_by_role("img", name="Failed")).to_be_visible()
    await row.locator("summary").click()
    await expect(row.get_by_role("region", name="stdout")).to_have_text("forked")


async def test_watching_keeps_nothing_awake_and_older_rows_can_be_reached(page, tenant, client):
    box = Sandbox.create(client=client)
    box.run("echo from-the-guest")
    await sign_in(page, tenant.api_key, f"#{box.id}")
    await timeline_row(page, "exit 0").locator("summary").click()
    await button(page, "Ask the sandbox for its output").click()
    await expect(page.get_by_role("region", name="stdout")).to_have_text("from-the-guest")
    await link(page, "Files").click()
    await expect(page.get_by_role("navigation", name="Path")).to_contain_text("home")
    # Longer than the time between any two of the page's reads.
    box.update(idle_timeout_s=6)
    await expect(state(page)).to_have_text("suspended")

    for number in range(200):
        box.update(metadata={"number": str(number)})
    await link(page, "Timeline").click()
    await page.reload()
    await expect(timeline_row(page, "")).to_have_count(200)
    await button(page, "Show older rows").click()
    await expect(timeline_row(page, "Suspend when idle")).to_have_count(1)
    await expect(timeline_row(page, "").last).to_contain_text("Create")
    await expect(button(page, "Show older rows")).to_have_count(0)
    assert client.operations(kind="wake") == []


async def test_a_slow_fork_shows_progress_and_then_its_failed_children(page, tenant, client):
    box = Sandbox.create(client=client, name="parent", queue_timeout_s=3600)
    await page.set_viewport_size(PHONE)
    await sign_in(page, tenant.api_key, f"#{box.id}")
    await button(page, "Fork").click()
    await page.get_by_label("Number of forks").fill(str(SLOTS))
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("region", name="Forking")).to_be_in_viewport()
    await check_layout(page, "forking")

    # The last child finds no slot, and waits until its create is canceled.
    await page.goto("/#/sandboxes?q=running")
    await expect(page.get_by_role("table").get_by_role("link")).to_have_count(SLOTS)
    await link(page, "Creating").click()
    await expect(page.get_by_role("table").get_by_role("link")).to_have_count(1)
    await page.get_by_role("table").get_by_role("link").click()
    await page.set_viewport_size(PHONE)
    waiting = page.get_by_role("region", name="Starting")
    await expect(waiting).to_contain_text("waited for room")
    await button(waiting, "Cancel").click()
    failure = page.get_by_role("alert").filter(has_text="1 fork did not start")
    await expect(failure).to_be_in_viewport(ratio=1)
    await page.goto(f"/#{box.id}")
    row = timeline_row(page, f"1 of {SLOTS} did not start")
    await row.locator("summary").click()
    await expect(row.get_by_role("region", name="Cause")).not_to_be_empty()
    await check_layout(page, "fork")


async def test_a_rollback_goes_to_the_chosen_snapshot_or_nowhere(page, tenant, client):
    box = Sandbox.create(client=client)
    box.files.write("note", "older")
    await sign_in(page, tenant.api_key, f"#/sandboxes/{box.id}/snapshots")
    await button(page, "Snapshot").click()
    await page.get_by_label("Name").fill("older")
    await confirm(page, "Take snapshot")
    await button(page, "Roll back to older").click()
    (older,) = client.snapshots()
    box.files.write("note", "newer")
    box.snapshot("newer")
    box.pause()
    await expect(state(page)).to_have_text("paused")
    await expect(page.locator("tbody tr")).to_have_count(2)
    await expect(page.get_by_role("dialog")).to_contain_text(f"older ({older.id})")
    await check_layout(page, "rollback")
    await confirm(page, "Roll back")
    await expect(state(page)).to_have_text("running")
    assert box.files.read_text("note") == "older"

    await button(page, "Roll back to older").click()
    client.delete_snapshot(older)
    await button(page.get_by_role("dialog"), "Roll back").click()
    await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("no snapshot")
    await page.keyboard.press("Escape")
    assert len(client.operations(kind="rollback")) == 1

    await link(page.get_by_role("navigation", name="Sections"), "Snapshots").click()
    await link(page, "New sandbox from newer").click()
    await expect(page.get_by_label("Snapshot", exact=True)).to_contain_text("newer")
    await button(page, "Create").click()
    await expect(state(page)).to_have_text("running")
    assert Sandbox.get(client.sandboxes()[0].id, client=client).files.read_text("note") == "newer"
    await page.goto("/#/snapshots")
    await expect(page.get_by_role("table")).to_be_visible()
    await check_layout(page, "snapshots")
    await button(page, "Delete newer").click()
    await confirm(page, "Delete")
    await expect(page.get_by_role("main")).to_contain_text("No snapshots.")


async def test_a_page_that_was_opened_by_name_stays_with_that_sandbox(page, tenant, client):
    first = Sandbox.create(client=client, name="reused")
    await sign_in(page, tenant.api_key, "#reused")
    await expect(state(page)).to_have_text("running")
    assert page.url.endswith(first.id)
    # The page hears nothing more, so its buttons stay enabled.
    await page.route(f"**/v1/sandboxes/{first.id}", abort_reads)
    await expect(page.get_by_role("status", name="Connection")).to_have_text("Not live")
    first.delete()
    second = Sandbox.create(client=client, name="reused")
    await button(page, "Pause").click()
    refusal = page.get_by_role("alert").filter(has_text=f"{first.id} is deleted")
    await expect(refusal).not_to_contain_text("/v1/")
    await button(page, "Delete").click()
    async with page.expect_response(lambda answer: answer.request.method == "DELETE") as deleted:
        await button(page.get_by_role("dialog"), "Delete").click()
    assert (await deleted.value).url.endswith(first.id) and second.info().state == "running"


async def abort_reads(route):
    await (route.abort() if route.request.method == "GET" else route.continue_())


async def test_a_failed_sandbox_says_why_and_offers_a_way_back(page, tenant, client):
    box = Sandbox.create(client=client, name="n" * 63)
    box.snapshot("before")
    await page.set_viewport_size(PHONE)
    await sign_in(page, tenant.api_key, f"#{box.id}")
    box.run("echo o > /proc/sysrq-trigger; sleep 600", user="root")
    await expect(page.get_by_role("region", name="The guest powered off")).to_be_in_viewport()
    await expect(timeline_row(page, "The sandbox failed")).to_have_count(1)
    await check_layout(page, "failed")
    await button(page, "Roll back to its newest snapshot").click()
    await confirm(page, "Roll back")
    await expect(state(page)).to_have_text("running")


async def test_it_says_why_a_host_has_paused_a_sandbox(page, tenant, client):
    box = Sandbox.create(client=client, name="writer")
    box.pause()
    reason = {"cause": "host_disk_full", "message": f"its worker's disk is nearly full {MARKUP}"}

    async def with_reason(route):
        answer = await (await route.fetch()).json()
        for each in answer.get("items", [answer]):
            each |= reason
        await route.fulfill(json=answer)

    await page.route(re.compile(rf"/v1/sandboxes(\?.*|/{box.id})$"), with_reason)
    await sign_in(page, tenant.api_key)
    await expect(page.get_by_role("table")).to_contain_text("Its host's disk is full")
    await link(page, "writer").click()
    await expect(page.get_by_role("region", name="Cause")).to_have_text(reason["message"])
    await check_layout(page, "held")


async def test_a_read_key_can_watch_and_is_offered_nothing_else(page, client):
    box = Sandbox.create(client=client, name="watched", record=True)
    box.run("echo confidential")
    refused = []
    page.on("response", lambda answer: answer.status == 403 and refused.append(answer.url))
    await sign_in(page, (key := client.keys.create(scopes=["read"])).key, "#watched")
    await expect(page.get_by_role("region", name="Metrics")).to_contain_text("MiB")
    await timeline_row(page, "exit 0").locator("summary").click()
    await expect(page.get_by_role("main")).to_contain_text("need a key with the scope use")
    await expect(page.get_by_role("main")).not_to_contain_text("confidential")
    await expect(button(page, "Pause")).to_have_count(0)
    for address in (f"sandboxes/{box.id}/terminal", f"sandboxes/{box.id}/files", "new", "keys"):
        await page.goto(f"/#/{address}")
        await expect(
            page.get_by_text("needs a key with the scope").filter(visible=True)
        ).to_have_count(1)
    client.keys.revoke(key.id)
    await expect(page.get_by_label("API key")).to_be_visible()
    assert not refused
