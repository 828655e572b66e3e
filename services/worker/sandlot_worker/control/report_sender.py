"""Sends the reports of recorded commands to the scheduler, encrypted and in batches."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from sandlot_shared.protocol import command_reports
from sandlot_shared.protocol.command_reports import CommandReport
from sandlot_shared.protocol.messages import ActivityBatch
from sandlot_shared.runtime.retries import PeriodicTask

_BATCH_WINDOW_S = 0.25
# With one more report of the largest size, and as base64, a batch fits in one bus message.
_BATCH_BYTES = 512 * 1024
_BATCH_REPORTS = 64
# How long a report is kept after it was sent, for readers who come before it is stored.
_KEEP_S = 15
# This bounds memory at about 256 MiB while the bus is down. The entry of a report that is dropped
# stays open, so a heartbeat's reply has the guest asked again.
_MAX_KEPT = 2048


@dataclass
class _Kept:
    report: CommandReport
    due_at: float
    is_sent: bool = False


class ReportSender:
    def __init__(self, worker_key: bytes, send: Callable[[ActivityBatch], Awaitable[None]]) -> None:
        self._key = worker_key
        self._send = send
        self._kept: dict[tuple[str, str, tuple[int, int]], _Kept] = {}
        self.task = PeriodicTask("recording", self._send_all, _KEEP_S)

    def add(self, report: CommandReport, within_s: float = 0) -> None:
        """The report is sent as it is by then, so call this after every change to it."""
        key, due_at = (report.sandbox_id, report.command_id, report.watch), time.monotonic()
        due_at += within_s
        if (earlier := self._kept.pop(key, None)) and not earlier.is_sent:
            due_at = min(due_at, earlier.due_at)
        self._kept[key] = _Kept(report, due_at)
        if len(self._kept) > _MAX_KEPT:
            del self._kept[next(iter(self._kept))]
        self.task.nudge()

    def recent(self, sandbox_id: str, command_ids: Collection[str]) -> list[CommandReport]:
        """The reports that may not be stored yet."""
        reports = (each.report for each in self._kept.values())
        return [e for e in reports if e.sandbox_id == sandbox_id and e.command_id in command_ids]

    async def _send_all(self) -> None:
        while not all(each.is_sent for each in self._kept.values()):
            # Wait for a batch to fill. This also leaves the CPU to the command's caller.
            await asyncio.sleep(_BATCH_WINDOW_S)
            while await self._send_batch():
                pass
            self._forget_sent()
        self._forget_sent()

    async def _send_batch(self) -> bool:
        now, size_bytes = time.monotonic(), 0
        batch: list[tuple[_Kept, bytes]] = []
        for each in self._kept.values():
            if not each.is_sent and each.due_at <= now:
                batch.append((each, sealed := command_reports.seal(self._key, each.report)))
                size_bytes += len(sealed)
                if size_bytes >= _BATCH_BYTES or len(batch) == _BATCH_REPORTS:
                    break
        if batch:
            await self._send(ActivityBatch([], [sealed for _, sealed in batch]))
        # A report that changed meanwhile has a new `_Kept`, which stays unsent.
        for each, _ in batch:
            each.is_sent, each.due_at = True, now
        return bool(batch)

    def _forget_sent(self) -> None:
        oldest = time.monotonic() - _KEEP_S
        self._kept = {k: e for k, e in self._kept.items() if not e.is_sent or e.due_at > oldest}
