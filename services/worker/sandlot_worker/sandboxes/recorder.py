"""Watches the commands of a sandbox with `record`, and reports their last output and their ends.

The output of a command that its caller waits for is copied as it passes, which costs the guest
nothing. For any other command, a task follows the output in the guest. Both add bytes by their
offsets, so they may overlap.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing, suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.command_reports import CommandReport, Tail
from sandlot_shared.protocol.wire import MAX_RECORDED_BYTES
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.control.report_sender import ReportSender
from sandlot_worker.microvm.machine import Machine

# A running command's output is stored this often. Only the loss of the host can lose the rest.
_SAVE_EVERY_S = 10
# A follower reads this much in a second, and then skips to the stream's end. So it does not slow a
# command that prints a lot.
_BYTES_PER_READ = 512 * 1024
_READ_EVERY_S = 1
_MIN_FRAME_COST_BYTES = 512
# Each follower holds one of the sandbox's connections. Further commands are polled.
_MAX_FOLLOWERS = 16
_CATCH_UP_TIMEOUT_S = 3
# How many commands one VM may announce by itself. Root in a guest could announce any number, and
# push real entries out of the record.
_MAX_ANNOUNCED = 256


class Recorder:
    """Watches one VM. `on_exit` gets the exits that it sees first, for the history."""

    def __init__(
        self,
        sandbox_id: str,
        epoch: int,
        machine: Machine,
        sender: ReportSender,
        on_exit: Callable[[str, calls.Exit], None],
    ) -> None:
        self.machine = machine
        self._sandbox_id = sandbox_id
        self._epoch = epoch
        self._sender = sender
        self._on_exit = on_exit
        self._open: dict[str, CommandReport] = {}
        self._followers = 0
        # The commands whose followers have read all that there is.
        self._current: set[str] = set()
        self._is_stopped = False
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._announced = 0
        self._listing = asyncio.create_task(self._adopt_running())
        machine.ended.add_done_callback(lambda _: self.stop())

    async def start(self, start: calls.StartCommand) -> AsyncGenerator[calls.Answer, None]:
        """Makes the call, and yields its answers."""
        report = self._report_on(start.id)
        report.started_at = report.started_at or datetime.now(UTC)
        try:
            async with aclosing(self.machine.agent.call(replace(start, describe=True))) as answers:
                async for answer in answers:
                    self._take(report, answer)
                    if not isinstance(answer, calls.CommandStatus):
                        yield answer
        finally:
            self._watch(report)

    def notice_exit(self, command_id: str) -> None:
        if report := self._open.get(command_id):
            report.ended_at = report.ended_at or datetime.now(UTC)

    def adopt(self, command_id: str) -> None:
        """Watches a command that the guest has named. It may have come with a snapshot."""
        if self._announced < _MAX_ANNOUNCED and self._unknown([command_id]):
            self._announced += 1
            report = self._report_on(command_id)
            report.may_be_inherited = True
            self._watch(report)

    def repair(self, open_ids: Collection[str]) -> None:
        """Watches the commands whose entries are open although nothing here is under way."""
        for command_id in self._unknown(open_ids):
            self._watch(self._report_on(command_id))

    async def catch_up(self, only: Collection[str] | None = None) -> None:
        """Reads what the guest has printed so far. A guest that does not answer is given up on."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_TIMEOUT_S):
                if not (self._listing.done() or self.machine.paused):
                    await asyncio.wait([self._listing])
                for command_id, report in list(self._open.items()):
                    is_current = command_id in self._current and not report.ended_at
                    if not is_current and (only is None or command_id in only):
                        await self._read(report, follow=False)

    def save(self) -> None:
        for report in self._open.values():
            self._sender.add(report)

    def stop(self) -> None:
        self._is_stopped = True
        self.save()
        self._open.clear()
        for task in (self._listing, *self._watchers.values()):
            task.cancel()

    def _unknown(self, command_ids: Collection[str]) -> set[str]:
        unknown = {each for each in command_ids if is_id(each, Kind.COMMAND)} - self._open.keys()
        recent = self._sender.recent(self._sandbox_id, unknown) if unknown else []
        return unknown - {each.command_id for each in recent if each.end or each.is_forgotten}

    def _report_on(self, command_id: str) -> CommandReport:
        if command_id not in self._open:
            self._open[command_id] = CommandReport(
                sandbox_id=self._sandbox_id,
                command_id=command_id,
                watch=(self._epoch, time.time_ns()),
                tails={"stdout": Tail(), "stderr": Tail()},
            )
        return self._open[command_id]

    def _is_open(self, report: CommandReport) -> bool:
        return self._open.get(report.command_id) is report

    def _close(self, report: CommandReport) -> None:
        if self._is_open(report):
            del self._open[report.command_id]

    def _take(self, report: CommandReport, answer: calls.Answer) -> None:
        within_s, known = _SAVE_EVERY_S, report.status
        match answer:
            case calls.CommandStatus() if not (known and known.cwd) or known.is_queued:
                # A note holds the values of variables.
                first = known or replace(answer, note="")
                report.status = replace(first, pid=answer.pid, cwd=answer.cwd, end=answer.end)
                within_s = 0
            case calls.Output():
                _append(report.tails[answer.stream], answer.offset, answer.data)
            case calls.Gap():
                _append(report.tails[answer.stream], answer.offset + answer.size_bytes, b"")
            case calls.Exit():
                report.ended_at = report.ended_at or datetime.now(UTC)
                # The guest is asked first if it gave no status with the output, as an older agent
                # does, or gave one before the command's turn.
                if known and not known.is_queued:
                    report.end, within_s = answer, 0
                    self._close(report)
            case _:
                return
        self._sender.add(report, within_s)

    def _watch(self, report: CommandReport) -> None:
        command_id = report.command_id
        if self._is_open(report) and command_id not in self._watchers and not self._is_stopped:
            self._watchers[command_id] = asyncio.create_task(self._follow(command_id))

    async def _follow(self, command_id: str) -> None:
        try:
            while report := self._open.get(command_id):
                next_read_at = time.monotonic() + _READ_EVERY_S
                follow = self._followers < _MAX_FOLLOWERS
                self._followers += follow
                await self._read(report, follow)
                self._followers -= follow
                if self._is_open(report):
                    await asyncio.sleep(next_read_at - time.monotonic())
        finally:
            del self._watchers[command_id]

    async def _read(self, report: CommandReport, follow: bool) -> None:
        if self.machine.paused or not self._is_open(report):
            return
        with suppress(AgentDisconnected, RequestError):
            if found := await self._list(report.command_id):
                self._take(report, found[0])
                await self._read_output(report, found[0], follow and not found[0].is_queued)
            elif self._is_open(report):
                self._close(report)
                # A start that was refused, or never arrived, may be sent again.
                if report.status or not report.started_at:
                    report.is_forgotten = True
                    self._sender.add(report)

    async def _read_output(
        self, report: CommandReport, status: calls.CommandStatus, follow: bool
    ) -> None:
        offsets = (
            max(tail.end, status.size_of(name) - MAX_RECORDED_BYTES)
            for name, tail in report.tails.items()
        )
        attach = calls.AttachCommand(report.command_id, next(offsets), next(offsets), follow, True)
        left_bytes = _BYTES_PER_READ
        try:
            async with aclosing(self.machine.agent.call(attach)) as answers:
                async for answer in answers:
                    if isinstance(answer, calls.Exit) and not report.ended_at:
                        # The guest reports no exit that a reader has seen.
                        self._on_exit(report.command_id, answer)
                    self._take(report, answer)
                    if follow and all(
                        tail.end >= status.size_of(name) for name, tail in report.tails.items()
                    ):
                        self._current.add(report.command_id)
                    size_bytes = len(answer.data) if isinstance(answer, calls.Output) else 0
                    if (left_bytes := left_bytes - max(size_bytes, _MIN_FRAME_COST_BYTES)) < 0:
                        return
        finally:
            if follow:
                self._current.discard(report.command_id)

    async def _adopt_running(self) -> None:
        """If this fails, a heartbeat's reply still names the sandbox's own commands."""
        with suppress(AgentDisconnected, RequestError):
            for status in await self._list(""):
                if not status.end:
                    self.adopt(status.id)

    async def _list(self, only: str) -> list[calls.CommandStatus]:
        answers = self.machine.agent.call(calls.ListCommands(only))
        return [each async for each in answers if isinstance(each, calls.CommandStatus)]


def _append(tail: Tail, offset: int, data: bytes) -> None:
    if offset > tail.end:
        tail.data, tail.end = b"", offset
    if new := data[tail.end - offset :]:
        tail.data, tail.end = (tail.data + new)[-MAX_RECORDED_BYTES:], tail.end + len(new)
