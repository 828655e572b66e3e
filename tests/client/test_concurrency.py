"""What the two flavors do not share: tasks, threads, forks and how each is interrupted."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT

import pytest

from sandlot import AsyncClient, AsyncSandbox, Sandbox


def python(script, url, api_key):
    environment = {"SANDLOT_URL": url, "SANDLOT_API_KEY": api_key}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes)


def states(direct, label):
    return [info.state for info in direct.sandboxes(metadata=label, include_deleted=True)]


def test_ctrl_c_during_create_leaves_no_sandbox(stack, link, direct, label):
    held = link.plan("POST", hold_reply=True)
    script = (
        "import sandlot, signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"sandlot.Sandbox.create(metadata={label})"
    )
    with python(script, link.url, stack.api_key) as program:
        assert held.struck.wait(120)
        program.send_signal(SIGINT)
        assert "KeyboardInterrupt" in program.communicate()[1]
    assert states(direct, label) == ["deleted"]


async def test_a_canceled_create_leaves_no_sandbox(stack, link, direct, label):
    held = link.plan("POST", hold_reply=True)
    async with AsyncClient(link.url, stack.api_key) as client:
        creating = asyncio.create_task(AsyncSandbox.create(client=client, metadata=label))
        assert await asyncio.to_thread(held.struck.wait, 120)
        # Frameworks built on anyio cancel again at every await.
        while not creating.done():
            creating.cancel()
            await asyncio.sleep(0.01)
    assert creating.cancelled()
    assert states(direct, label) == ["deleted"]


async def test_a_canceled_fork_leaves_no_child(stack, link, direct, shared_id, label):
    async with AsyncClient(link.url, stack.api_key) as client:
        parent = await AsyncSandbox.get(shared_id, client=client)
        held = link.plan("POST", hold_reply=True)
        forking = asyncio.create_task(parent.fork(2, metadata=label))
        assert await asyncio.to_thread(held.struck.wait, 120)
        forking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await forking
    assert states(direct, label) == ["deleted", "deleted"]


async def test_a_canceled_run_kills_a_command_whose_id_never_arrived(stack, link, shared_id, path):
    async with AsyncClient(link.url, stack.api_key) as client:
        box = await AsyncSandbox.get(shared_id, client=client)
        held = link.plan("POST", hold_reply=True)
        running = asyncio.create_task(box.run(f"echo $$ > {path}; sleep 300"))
        assert await asyncio.to_thread(held.struck.wait, 120)
        await box.run(f"until [ -s {path} ]; do sleep 0.1; done")
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert (await box.run(f"while kill -0 $(cat {path}); do sleep 0.1; done", timeout_s=30)).ok


async def test_async_with_create_tasks_and_async_callbacks(stack, label):
    heard = []

    async def hear(text):
        await asyncio.sleep(0)
        heard.append(text)

    async with (
        AsyncClient(stack.url, stack.api_key) as client,
        AsyncSandbox.create(client=client, metadata=label) as box,
    ):
        await asyncio.gather(*(box.run(["echo", str(n)], on_stdout=hear) for n in range(8)))
    assert sorted(heard) == [f"{n}\n" for n in range(8)]
    assert (await box.info()).state == "deleted"


async def test_the_blocking_sdk_works_inside_a_running_loop(direct, shared_id):
    assert Sandbox.get(shared_id, client=direct).run("echo hi").stdout == "hi\n"


def test_threads_share_a_client(direct, shared_id):
    box = Sandbox.get(shared_id, client=direct)
    with ThreadPoolExecutor(8) as threads:
        outputs = threads.map(lambda n: box.run(["echo", str(n)]).stdout, range(16))
    assert list(outputs) == [f"{n}\n" for n in range(16)]


def test_each_fork_and_each_event_loop_gets_its_own_connection(stack, link):
    script = """
import asyncio, os, sandlot
sandlot.Sandbox.list(limit=1)
if os.fork() == 0:
    sandlot.Sandbox.list(limit=1)
    os._exit(0)
os.wait()
sandlot.Sandbox.list(limit=1)
for _ in range(2):
    asyncio.run(sandlot.AsyncSandbox.list(limit=1))
"""
    with python(script, link.url, stack.api_key) as program:
        assert program.communicate() == ("", "")
    assert (len(link.requests), link.connections) == (5, 4)
