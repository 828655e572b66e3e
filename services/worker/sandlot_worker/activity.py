"""How long a sandbox has been idle."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandlot_shared.errors import Refusal
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.machines import Machine


class Activity:
    """By the wall clock, so that it means the same to the next worker process."""

    def __init__(self, active_at: float | None) -> None:
        self._active_at = active_at or time.time()
        self._open = 0
        self._watch: asyncio.Task[None] | None = None
        self._watch_broke = False

    def touch(self) -> None:
        self._active_at = time.time()

    def active_at(self, paused: bool) -> float:
        """A call that waits on a paused sandbox does not keep it in memory."""
        if self._open and not paused:
            self.touch()
        return self._active_at

    @contextmanager
    def during(self) -> Iterator[None]:
        self._open += 1
        self.touch()
        try:
            yield
        finally:
            self._open -= 1
            self.touch()

    def watch_commands(self, machine: Machine) -> None:
        """Count the time until the guest runs no `keep_awake` command.

        The guest keeps that count, so it carries over a restart, a wake and a fork.
        """
        self.stop_watching()
        self._watch_broke = False
        self._watch = asyncio.create_task(self._while_kept_awake(machine))

    def renew_watch(self, machine: Machine) -> None:
        """After a pause, in which the connection may have timed out."""
        if self._watch_broke:
            self.watch_commands(machine)

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _while_kept_awake(self, machine: Machine) -> None:
        # Not `during`: finding no such command is no activity.
        self._open += 1
        try:
            await machine.agent.until_none_keeps_awake()
        except (AgentDisconnected, Refusal):
            self._watch_broke = True
        finally:
            self._open -= 1
