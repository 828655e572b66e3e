"""The page of volumes, and a sandbox's mounts."""

from playwright.async_api import expect

from sandlot import MountVolume, Sandbox
from tests.console.conftest import button, check_layout, confirm, link, sign_in


async def test_a_volume_is_made_committed_and_deleted(page, tenant, client):
    await sign_in(page, tenant.api_key, "#/volumes")
    await button(page, "New volume").click()
    await page.get_by_label("Name").fill("work")
    await page.get_by_label("Size in MiB").fill("64")
    await confirm(page, "Create")
    table = page.get_by_role("table", name="Volumes")
    await expect(table).to_contain_text("64 MiB")

    with Sandbox.create(client=client, name="agent", volumes=[MountVolume("work", "/work")]):
        client.volumes.create("dataset")
        await button(page, "Commit work").click()
        await expect(table).to_contain_text("1 · just now")
        await check_layout(page, "volumes")
        await link(table, "agent").click()
        await link(page, "Details").click()
        await expect(page.get_by_role("main")).to_contain_text("work at /work, version 1")
        await check_layout(page, "mounts")

    await link(page, "Volumes").click()
    await button(page, "Delete work").click()
    await confirm(page, "Delete")
    await expect(table).not_to_contain_text("work")
