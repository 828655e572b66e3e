"""The terminal and the file browser."""

import os
import re
import tarfile

from playwright.async_api import expect

from sandlot import Sandbox
from tests.console.conftest import (
    MARKUP,
    PHONE,
    button,
    check_layout,
    confirm,
    link,
    sign_in,
    state,
)


async def test_a_terminal_follows_its_window_and_outlasts_a_reload_and_a_suspend(
    page, tenant, client
):
    box = Sandbox.create(client=client, name="dev")
    await sign_in(page, tenant.api_key, f"#/sandboxes/{box.id}/terminal")
    screen = page.locator(".xterm-rows")

    async def run(line):
        await expect(button(page, "End the shell")).to_be_visible()
        await page.keyboard.insert_text(line)
        await page.keyboard.press("Enter")

    await button(page, "Start a shell").press("Enter")
    await expect(screen).to_contain_text("$")
    await run(r"kept=$((6*7)); printf '\e[38;2;1;2;250mtrue%s \e[32mgreen%s\e[0m\n' é é")
    await expect(screen.get_by_text("trueé")).to_have_css("color", "rgb(1, 2, 250)")
    await expect(screen.get_by_text("greené")).to_have_css("color", "rgb(78, 154, 6)")
    await run("until [ $(stty size | cut -d' ' -f2) -lt 60 ]; do sleep 1; done; echo narrow-$kept")
    await page.set_viewport_size(PHONE)
    await expect(screen).to_contain_text("narrow-42")
    await check_layout(page, "terminal")
    await page.keyboard.press("Control+.")
    await expect(button(page, "End the shell")).to_be_focused()

    await page.reload()
    await button(page, "Reconnect").click()
    await expect(screen).to_contain_text("narrow-42")
    box.suspend()
    await expect(state(page)).to_have_text("suspended")
    await button(page, "Wake it and reconnect").click()
    await run("echo woken-$kept")
    await expect(screen).to_contain_text("woken-42")
    await button(page, "End the shell").click()
    await expect(page.get_by_role("main")).to_contain_text("The shell has ended")
    await expect(button(page, "Start a shell")).to_be_visible()


async def test_files_with_awkward_names_go_up_and_down_whole(page, tenant, client, tmp_path):
    box = Sandbox.create(client=client, name="dev")
    folder, name, content = "a &b=%41+?#", f"{MARKUP} é+&.bin", os.urandom(300_000)
    box.run(rf"mkdir '{folder}'; ln -s '{folder}' shortcut; printf 'gr\374n' > $(printf 'caf\351')")
    await sign_in(page, tenant.api_key, f"#/sandboxes/{box.id}/files")
    dialog = page.get_by_role("dialog")
    await button(page, "caf\ufffd").press("Enter")
    await expect(dialog.get_by_role("region", name="Content")).to_have_text("grün")
    await page.keyboard.press("Escape")
    await expect(button(page, "caf\ufffd")).to_be_focused()
    await check_layout(page, "files")

    async def upload(data):
        async with page.expect_file_chooser() as chooser:
            await button(page, "Upload").click()
        await (await chooser.value).set_files(
            {"name": name, "mimeType": "text/html", "buffer": data}
        )

    async def download(what):
        async with page.expect_download() as started:
            await button(page, f"Download {what}").click()
        await (await started.value).save_as(tmp_path / "saved")
        return tmp_path / "saved"

    await link(page, folder).click()
    await expect(page.get_by_role("main")).to_contain_text("This folder is empty")
    await upload(b"first")
    await expect(page.get_by_role("table")).to_contain_text("5 B")
    await upload(content)
    await expect(dialog).to_contain_text(name)
    assert box.files.read_text(f"{folder}/{name}") == "first"
    await confirm(page, "Replace")
    await expect(page.get_by_role("table")).to_contain_text("293 KiB")
    await page.reload()
    assert (await download(name)).read_bytes() == content

    await page.go_back()
    with tarfile.open(await download(folder)) as archive:
        assert archive.extractfile(name).read() == content
    await button(page, f"shortcut → {folder}").click()
    await button(page, f"Delete {name}").click()
    await confirm(page, "Delete")
    assert box.files.list(folder) == []

    await button(page, "Go to").click()
    await dialog.get_by_label("Path").fill("/root")
    await confirm(page, "Go")
    await expect(page.get_by_role("main")).to_contain_text(re.compile("permission denied", re.I))
    await page.get_by_label("As root").check()
    await button(page, "New folder").click()
    await dialog.get_by_label("Name").fill("made")
    await confirm(page, "Create")
    await expect(link(page, "made")).to_be_visible()
    assert box.run("test -d /root/made", user="root").exit_code == 0
