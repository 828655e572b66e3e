"""What a command, a terminal and a watcher say when their sandbox ends."""

import asyncio
from contextlib import suppress

import e2b
from support import IS_BASELINE, got, until

SIZE = e2b.PtySize(rows=24, cols=80)


def check(error, reason):
    assert isinstance(error, e2b.SandboxException), repr(error)
    assert (reason if IS_BASELINE else "killed or reached its end of life") in str(error), error
    assert "timeout" not in str(error).lower() and "timed out" not in str(error), error
    assert isinstance(error, getattr(e2b, "SandboxNotRunningException", Exception)), repr(error)


async def error_of(call):
    try:
        await got(call())
    except Exception as error:
        return error


async def blocking():
    box = e2b.Sandbox.create()
    command = box.commands.run("sleep 600", background=True, timeout=0)
    terminal, watch = box.pty.create(SIZE, timeout=0), box.files.watch_dir("/tmp")
    box.kill()
    for call in (command.wait, terminal.wait, watch.get_new_events):
        check(await error_of(call), "it was killed")


async def concurrent(end, reason):
    box, exits = await e2b.AsyncSandbox.create(), asyncio.Queue()
    command = await box.commands.run("sleep 600", background=True, timeout=0)
    terminal = await box.pty.create(SIZE, on_data=len, timeout=0)
    await box.files.watch_dir("/tmp", on_event=repr, on_exit=exits.put_nowait, timeout=0)
    await end(box)
    for error in (await error_of(command.wait), await error_of(terminal.wait), await exits.get()):
        check(error, reason)
    await box.kill()


async def power_off(box):
    with suppress(e2b.SandboxException):
        await box.commands.run("kill 1", user="root")


async def deadline():
    box = e2b.Sandbox.create()
    command = box.commands.run("sleep 600", background=True, timeout=0)
    box.set_timeout(1)
    await until(lambda: not box.is_running())
    error = await error_of(command.wait)
    assert isinstance(error, e2b.TimeoutException) and "timeout" in str(error), repr(error)


async def main():
    await blocking()
    await concurrent(lambda box: box.kill(), "it was killed")
    await concurrent(power_off, "it failed (guest_shutdown)")
    if IS_BASELINE:
        await deadline()


asyncio.run(main())
