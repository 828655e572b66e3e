"""Puts the starts and exits of one sandbox's commands into its history."""

import asyncio
import posixpath
import re
from contextlib import aclosing, suppress

from sandlot_shared import calls
from sandlot_shared.errors import Refusal
from sandlot_shared.events import CommandExited, CommandStarted
from sandlot_shared.ids import Kind, is_id
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.journal import Journal
from sandlot_worker.machines import Machine

_PLAIN_PROGRAM = re.compile(r"[\w./+-]{1,200}(?=[\s;]|$)", re.ASCII)
# A guest's root can send these without end.
_BETWEEN_EXITS_S = 0.01


class CommandLog:
    """Each event has a key, so it is recorded once however many readers see it."""

    def __init__(self, sandbox_id: str, journal: Journal) -> None:
        self._sandbox_id = sandbox_id
        self._journal = journal
        self._watched: Machine | None = None
        self._watch: asyncio.Task[None] | None = None

    def started(self, start: calls.StartCommand) -> None:
        event = CommandStarted(start.id, _program(start))
        self._journal.note(self._sandbox_id, event, key=f"{start.id}-started")

    def exited(self, command_id: str, end: calls.Exit) -> None:
        if is_id(command_id, Kind.COMMAND):
            event = CommandExited(command_id, end.outcome, end.exit_code)
            self._journal.note(self._sandbox_id, event, key=f"{command_id}-exited")

    def watch(self, machine: Machine) -> None:
        """For the exits of commands that nobody reads."""
        if machine is not self._watched or (self._watch and self._watch.done()):
            self.stop_watching()
            self._watched, self._watch = machine, asyncio.create_task(self._follow(machine))

    def renew_watch(self, machine: Machine) -> None:
        """After a pause, in which the connection may have timed out."""
        if self._watched:
            self.watch(machine)

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _follow(self, machine: Machine) -> None:
        with suppress(AgentDisconnected, Refusal):
            async with aclosing(machine.agent.call(calls.WatchExits())) as answers:
                async for answer in answers:
                    if isinstance(answer, calls.CommandFacts) and answer.end:
                        self.exited(answer.id, answer.end)
                    await asyncio.sleep(_BETWEEN_EXITS_S)


def _program(start: calls.StartCommand) -> str:
    """Never more than a program's name: a script may begin with `TOKEN=secret`."""
    first = _PLAIN_PROGRAM.match(start.argv[0] if start.argv else (start.shell or "").lstrip())
    return posixpath.basename(first[0]) if first else "shell"
