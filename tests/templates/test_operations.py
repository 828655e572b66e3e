"""Builds as operations on their template, through the CLI and both SDKs."""

import asyncio
import json
import signal

import pytest

from sandlot import AsyncClient, ConflictError, Sandbox
from tests.templates.images import save_image

ENDLESS = {"image": "base", "start": "echo started-$((1 + 1))", "ready": "sleep 600"}
ENDLESS_FLAGS = [f"--{name}={value}" for name, value in ENDLESS.items()]


def read_until(process, text):
    for line in process.stderr:
        if text in line.decode():
            return line.decode()
    pytest.fail(f"the build ended without printing {text!r}")


def test_a_second_shell_lists_follows_and_cancels_a_build(cli, client, tmp_path):
    archive = save_image(tmp_path / "image.tar")
    with cli.start("template", "build", "shared", *ENDLESS_FLAGS) as first:
        read_until(first, "started-2")
        listed = cli.text("operation", "ls", "--target", "shared", "--state", "running", "--json")
        (running,) = json.loads(listed)
        assert (running["kind"], running["sandbox_id"]) == ("build", None)
        assert "started-2" in cli.text("events", "--operation", running["id"])

        with cli.start("template", "build", "shared", "--archive", archive) as second:
            assert running["id"] in read_until(second, "Waiting for an earlier build")
            table = cli.text("operation", "ls", "--kind", "build", "--target", "shared")
            assert [line.split()[2] for line in table.splitlines()] == [
                "STATE",
                "queued",
                "running",
            ]
            for _ in range(2):
                assert cli.text("operation", "cancel", running["id"]) == f"{running['id']}\n"
            version, log = second.communicate()
        assert second.returncode == 0, log
        assert b"canceled" in first.communicate()[1] and first.returncode == 1

    template = client.templates.get("shared")
    assert version.decode() == f"shared:{template.versions[0].id}\n"
    built, canceled = client.operations(target_id=template.id)
    assert "canceled" in cli.error("operation", "wait", canceled.id)
    assert json.loads(cli.text("operation", "get", built.id, "--json"))["state"] == "succeeded"
    assert built.id in cli.error("operation", "cancel", built.id)
    assert "template.version_added" in cli.text("events", "--target", "shared")


def test_ctrl_c_cancels_a_build(cli, client):
    with cli.start("template", "build", "interrupted", *ENDLESS_FLAGS) as process:
        read_until(process, "started-2")
        process.send_signal(signal.SIGINT)
    assert process.returncode == 128 + signal.SIGINT
    assert client.operations(kind="build", limit=1)[0].state == "canceled"


async def test_a_canceled_task_cancels_its_build_also_one_from_a_sandbox(stack):
    async def start(name, until, **source):
        seen = asyncio.Event()

        def on_log(text):
            if until in text:
                seen.set()

        task = asyncio.create_task(client.templates.build(name, on_log=on_log, **source))
        await asyncio.wait_for(seen.wait(), 120)
        return task

    async with AsyncClient(stack.url, stack.api_key) as client:
        with stack.client() as blocking, Sandbox.create(client=blocking) as box:
            running = await start("tasks", "started-2", **ENDLESS)
            waiting = await start("tasks", "earlier build", sandbox_id=box.id)
            for task in waiting, running:
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
            builds = await client.operations(kind="build", limit=2)
            assert [each.state for each in builds] == ["canceled", "canceled"]
            assert await client.cancel(builds[0]) == builds[0]
            with pytest.raises(ConflictError):
                await client.cancel(box.creation.id)

        events = [each async for each in client.events(target_id=builds[0].target_id)]
        assert {each.targetid for each in events} == {builds[0].target_id}
        assert [each.type for each in events].count("operation.canceled") == 2


def test_a_target_is_found_by_its_name_unless_two_have_it(cli, client):
    assert "no sandbox, snapshot, template or volume" in cli.error(
        "operation", "ls", "--target", "twin"
    )
    with Sandbox.create(client=client, name="twin") as box:
        assert cli.text("operation", "ls", "-q", "--target", "twin") == f"{box.creation.id}\n"
        client.templates.build("twin", sandbox_id=box.id)
        refusal = cli.error("operation", "ls", "--target", "twin")
        assert box.id in refusal and client.templates.get("twin").id in refusal
