"""The pages of templates, keys, usage and workers."""

import re

import httpx
from playwright.async_api import expect

from sandlot import Sandbox
from tests.console.conftest import (
    MARKUP,
    SLOTS,
    button,
    check_layout,
    confirm,
    form_error,
    link,
    sign_in,
    state,
)
from tests.support import DIRECT


async def test_a_build_shows_its_log_and_can_be_canceled(page, tenant, client):
    box = Sandbox.create(client=client)
    version = client.templates.build("kept", sandbox_id=box.id)
    await sign_in(page, tenant.api_key, "#/templates")
    await link(page, "New build").click()
    await page.get_by_label("Name").fill("web")
    await page.get_by_label("Dockerfile", exact=True).fill("#" * 140_000)
    await button(page, "Build").click()
    await expect(form_error(page)).to_contain_text("Dockerfile: expected")
    await page.get_by_label("Build from").select_option("image")
    await page.get_by_label("Image", exact=True).fill("base")
    await page.get_by_text("Size and start command").click()
    await page.get_by_label("Start command").fill("echo step-$((6*7))")
    await page.get_by_label("Ready check").fill("sleep 3000")
    await button(page, "Build").click()
    await expect(page.get_by_role("region", name="Log")).to_contain_text("step-42")
    await check_layout(page, "build")
    await button(page, "Cancel").click()
    await confirm(page, "Cancel the build")
    await expect(state(page)).to_have_text("canceled")

    await link(page, "Templates").click()
    builds = page.get_by_role("table", name="Builds")
    await expect(builds.get_by_role("link")).to_have_text(["web", "kept"])
    await expect(link(page, "New sandbox from science")).to_be_visible()
    await check_layout(page, "templates")
    await link(page.get_by_role("table", name="Templates"), "kept").click()
    versions = page.get_by_role("table", name="Versions")
    await expect(versions).to_contain_text("latest")
    await check_layout(page, "template")
    await versions.get_by_role("link").click()
    await expect(page.get_by_label("Template", exact=True)).to_have_value(str(version))
    await page.go_back()
    await versions.get_by_role("button").click()
    await confirm(page, "Delete")
    await expect(page.get_by_role("main")).to_contain_text("It has no version.")


async def test_a_key_is_shown_once_and_can_be_revoked(page, tenant):
    await sign_in(page, tenant.api_key, "#/keys")
    await button(page, "New key").press("Enter")
    await page.get_by_label("Label").fill(MARKUP)
    await page.get_by_label("Scope").select_option("read")
    await page.get_by_label("Expires after").fill("2")
    await page.keyboard.press("Enter")
    key = await page.get_by_role("textbox", name="New key").input_value()
    await confirm(page, "Done")

    def whoami():
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.get(f"{tenant.url}/v1/whoami", headers=headers, **DIRECT)

    assert whoami().json()["scopes"] == ["read"] and key not in await page.content()
    await expect(page.get_by_role("row", name=MARKUP)).to_contain_text(
        re.compile("in (47 h|2 days)")
    )
    await check_layout(page, "keys")
    await button(page, f"Revoke {MARKUP}").click()
    await confirm(page, "Revoke")
    assert whoami().status_code == 401


async def test_workers_show_their_load_and_usage_its_parts(page, tenant, client, api):
    box = Sandbox.create(client=client, metadata={"team": MARKUP})
    (worker,) = api.get("/v1/workers").json()["items"]
    await sign_in(page, tenant.api_key, "#/workers")
    shown = page.get_by_role("region", name=worker["id"])
    await expect(shown).to_contain_text(re.compile(rf"Slots\s*1 of {SLOTS}\s*Memory\s*512 MiB of"))
    await expect(page.locator(".plot circle")).to_have_count(1)
    statement = page.get_by_role("region", name="The CPU is emulated")
    await expect(statement).to_have_count(int(worker["accelerator"] == "tcg"))
    await check_layout(page, "workers")

    await link(page, "Usage").click()
    await expect(link(page, box.id)).to_be_visible()
    await check_layout(page, "usage")
    await page.get_by_label("Split by a metadata key").fill("team")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("table")).to_contain_text(MARKUP)
    await link(page, "Last month").click()
    await expect(page.get_by_role("main")).to_contain_text("Nothing was used.")
