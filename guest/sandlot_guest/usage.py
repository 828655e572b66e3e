"""CPU, memory and disk, as the guest's kernel counts them."""

import os

from sandlot_guest import protocol
from sandlot_guest.connection import DONE_FRAME, Connection, Exchange
from sandlot_guest.loop import Loop

_WINDOW_S = 0.25


class Sample(Exchange):
    """Measures CPU use over a short window, and answers with that, memory and disk."""

    def __init__(self, loop: Loop, connection: Connection, _fields: list[bytes]) -> None:
        self._loop, self._connection = loop, connection
        self._busy_before, self._all_before = _ticks()
        connection.exchange = self
        connection.send(DONE_FRAME)
        loop.call_later(_WINDOW_S, self._answer)

    def release(self) -> None:
        self._loop.cancel(self._answer)

    def _answer(self) -> None:
        busy, all_ticks = _ticks()
        with open("/proc/meminfo", "rb") as file:
            kib = {line.split()[0]: int(line.split()[1]) for line in file}
        disk = os.statvfs("/")
        body = protocol.USAGE_BODY.pack(
            max(busy - self._busy_before, 0) / max(all_ticks - self._all_before, 1),
            busy / os.sysconf("SC_CLK_TCK"),
            (kib[b"MemTotal:"] - kib[b"MemAvailable:"]) * 1024,
            kib[b"Cached:"] * 1024,
            kib[b"MemTotal:"] * 1024,
            (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            disk.f_blocks * disk.f_frsize,
        )
        self._connection.finish(protocol.frame(protocol.USAGE, body) + DONE_FRAME)


def _ticks() -> tuple[int, int]:
    with open("/proc/stat", "rb") as file:
        user, nice, system, idle, waiting, hard, soft, stolen = map(
            int, file.readline().split()[1:9]
        )
    busy = user + nice + system + hard + soft
    return busy, busy + idle + waiting + stolen
