"""Records the starts and exits of one sandbox's commands as activity events.

For a sandbox with `record`, it also keeps a `Recorder` on the present VM.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing, suppress

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import CommandExited, CommandStarted
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.runtime.rate_limit import TokenBucket
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.control.report_sender import ReportSender
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.sandboxes.recorder import Recorder

# The rate limit on exits for which this process saw no start. Root in a guest could send any number
# of those.
_UNEXPECTED_PER_S = 10
_UNEXPECTED_BURST = 128


class CommandLog:
    """May record a start or an exit twice, since the store keeps only one of each.

    The store also ends the commands of a VM that is gone, which the worker cannot always do.
    """

    def __init__(self, sandbox_id: str, activity: ActivityBuffer, reports: ReportSender) -> None:
        self.recorder: Recorder | None = None
        self._reports = reports
        self._sandbox_id = sandbox_id
        self._activity = activity
        self._watched: Machine | None = None
        self._watch: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._expected_exits = 0
        self._unexpected = TokenBucket(_UNEXPECTED_PER_S, _UNEXPECTED_BURST)

    async def record(self, machine: Machine, epoch: int) -> None:
        if self.recorder and self.recorder.machine is machine:
            return
        if self.recorder:
            self.recorder.stop()
        self.recorder = Recorder(self._sandbox_id, epoch, machine, self._reports, self.exited)
        # A command that came with a fork must be listed before a caller can make it end.
        await self.recorder.catch_up(only=())

    def started(self, start: calls.StartCommand) -> None:
        if is_id(start.id, Kind.COMMAND):
            self._expected_exits += 1
            event = CommandStarted(start.id, calls.program_of(start))
            self._activity.add(self._sandbox_id, event)

    def started_unread(self, machine: Machine, start: calls.StartCommand) -> None:
        """For a command that the worker itself has started, and whose output nobody reads."""
        self.started(start)
        if self.recorder:
            self.recorder.adopt(start.id)
        self.catch_up(machine, start.id)

    def exited(self, command_id: str, end: calls.Exit) -> None:
        if is_id(command_id, Kind.COMMAND):
            event = CommandExited(command_id, end.outcome, end.exit_code)
            self._activity.add(self._sandbox_id, event)
        if self.recorder:
            self.recorder.notice_exit(command_id)
        self._expected_exits = max(self._expected_exits - 1, 0)

    def watch(self, machine: Machine) -> None:
        """Subscribes to the guest's exits, for commands whose output nobody is reading."""
        if machine is not self._watched or (self._watch and self._watch.done()):
            if self._watch:
                self._watch.cancel()
            self._watched, self._watch = machine, self._run(self._follow(machine))

    def catch_up(self, machine: Machine, command_id: str = "") -> None:
        """Watches, and also asks the guest for an exit that may have been missed.

        The guest may have sent it to a reader that had just disconnected. Without `command_id`,
        this asks for all exits, since a worker that crashed may have left any of them unrecorded.
        """
        self.watch(machine)
        self._run(self._list(machine, command_id))

    def renew_watch(self, machine: Machine) -> None:
        """Restarts the watch if its connection broke, as it can during a pause."""
        if self._watched:
            self.watch(machine)

    def stop_watching(self) -> None:
        if self.recorder:
            self.recorder.stop()
        for task in self._tasks:
            task.cancel()

    def _run(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow(self, machine: Machine) -> None:
        with suppress(AgentDisconnected, RequestError):
            async with aclosing(machine.agent.call(calls.WatchExits())) as answers:
                async for answer in answers:
                    if isinstance(answer, calls.CommandStatus):
                        if self.recorder:
                            self.recorder.adopt(answer.id)
                        await self._take(answer.id, answer.end)

    async def _list(self, machine: Machine, command_id: str) -> None:
        with suppress(AgentDisconnected, RequestError):
            ends = [
                (answer.id, answer.end)
                async for answer in machine.agent.call(calls.ListCommands(command_id))
                if isinstance(answer, calls.CommandStatus) and is_id(answer.id, Kind.COMMAND)
            ]
            for each, end in reversed(ends[-1:] if command_id else ends):
                if end:
                    await self._take(each, end)

    async def _take(self, command_id: str, end: calls.Exit | None) -> None:
        while not ((end and self._expected_exits) or self._unexpected.take()):
            await asyncio.sleep(1 / _UNEXPECTED_PER_S)
        if end:
            self.exited(command_id, end)
