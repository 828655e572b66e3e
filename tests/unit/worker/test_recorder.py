"""The recorder, with agents that a stack's tests cannot give it."""

import asyncio
from types import SimpleNamespace

from sandlot_shared.protocol import calls
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_worker.control.report_sender import ReportSender
from sandlot_worker.sandboxes.recorder import Recorder

EXIT = calls.Exit("exited", 3)


async def older_agent(call):
    """Knows every command as ended, and describes none along with its output."""
    yield calls.Done()
    if isinstance(call, calls.ListCommands):
        if call.only:
            yield calls.CommandStatus(call.only, 7, "user", ["make"], False, 0, EXIT, "A=secret", 2)
        yield calls.Done()
        return
    if isinstance(call, calls.StartCommand) or not call.stdout_offset:
        yield calls.Output("stdout", 0, b"hi")
    yield EXIT


def new_recorder():
    machine = SimpleNamespace(
        agent=SimpleNamespace(call=older_agent), paused=False, ended=asyncio.Future()
    )
    sender = ReportSender(bytes(32), None)
    return Recorder("sb", 1, machine, sender, lambda *_: None), sender


async def test_an_older_agent_is_asked_for_what_it_does_not_send():
    recorder, sender = new_recorder()
    start = calls.StartCommand(new_id(Kind.COMMAND, "local"), "", argv=["make"], attach=True)
    assert [each async for each in recorder.start(start)][-1] == EXIT
    await recorder.catch_up()
    (report,) = sender.recent("sb", {start.id})
    assert (report.tails["stdout"].data, report.end) == (b"hi", EXIT)
    assert (report.status.user, report.status.note) == ("user", "")
    recorder.stop()


async def test_a_guest_cannot_flood_the_record_with_commands_that_it_invents():
    recorder, sender = new_recorder()
    invented = {new_id(Kind.COMMAND, "local") for _ in range(300)}
    for each in invented:
        recorder.adopt(each)
    await recorder.catch_up()
    assert len(sender.recent("sb", invented)) == 256
    recorder.stop()
