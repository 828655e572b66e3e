"""Tracks how long a sandbox has been idle, for the scheduler's idle timers."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandlot_shared.domain.errors import RequestError
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.machine import Machine


class IdleTracker:
    """A sandbox is active while it has an open call or a running `keep_awake` command.

    Times are by the wall clock, so that they stay valid for the next worker process.
    """

    def __init__(self, active_at: float | None) -> None:
        self._active_at = active_at or time.time()
        self._open = 0
        self.calls_begun = 0
        self._watch: asyncio.Task[None] | None = None
        self._watch_broke = False

    @property
    def has_open_calls(self) -> bool:
        return self._open > 0

    def touch(self) -> None:
        self._active_at = time.time()

    def active_at(self, paused: bool) -> float:
        """When the sandbox was last active.

        Open calls do not count while it is paused, so a waiting call cannot keep it from being
        suspended.
        """
        if self._open and not paused:
            self.touch()
        return self._active_at

    @contextmanager
    def during(self) -> Iterator[None]:
        """Counts the block as an open call."""
        self._open += 1
        self.calls_begun += 1
        self.touch()
        try:
            yield
        finally:
            self._open -= 1
            self.touch()

    def watch_commands(self, machine: Machine) -> None:
        """Counts the sandbox as active until the guest has no `keep_awake` command running.

        The guest tracks those commands, so they still count after a worker's restart, a wake or a
        fork.
        """
        self.stop_watching()
        self._watch_broke = False
        self._watch = asyncio.create_task(self._while_kept_awake(machine))

    def renew_watch(self, machine: Machine) -> None:
        """Restarts the watch if its connection broke, as it can during a pause."""
        if self._watch_broke:
            self.watch_commands(machine)

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _while_kept_awake(self, machine: Machine) -> None:
        # `during` would reset the idle time even if there is no such command.
        self._open += 1
        try:
            await machine.agent.until_none_keeps_awake()
        except (AgentDisconnected, RequestError):
            self._watch_broke = True
        finally:
            self._open -= 1
