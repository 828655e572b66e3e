"""Turns the kernel's free page reporting on and off. While it is on, the host frees those pages."""

import os

from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.protocol import PAGE_BYTES

# The kernel reports free blocks of at least this order. 9 is 2 MiB, and no block is of order 11.
# Firecracker needs a mapping for each hole in a clone's memory, so smaller ones could use up all
# the mappings that a process may have.
_ORDER = "/sys/module/page_reporting/parameters/page_reporting_order"
_ON, _OFF = 9, 11
_HUGE_PAGES = "/proc/sys/vm/nr_hugepages"
# More than a CPU keeps to itself when they are freed.
_NUDGE_PAGES = 8
# With less free there is little to report, and taking those pages could cost a process its life.
_NUDGE_ABOVE_BYTES = 64 * 1024**2


def turn_off() -> None:
    _write(_ORDER, _OFF)


def serve(connection: Connection, fields: list[bytes]) -> None:
    _write(_ORDER, _ON if fields[0] else _OFF)
    if fields[0] and os.sysconf("SC_AVPHYS_PAGES") * PAGE_BYTES > _NUDGE_ABOVE_BYTES:
        # The kernel starts to report when a large block is freed, which an idle guest never does.
        with open(_HUGE_PAGES, "rb") as file:
            reserved = int(file.read())
        _write(_HUGE_PAGES, reserved + _NUDGE_PAGES)
        _write(_HUGE_PAGES, reserved)
    connection.send(DONE_FRAME)


def _write(path: str, value: int) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(b"%d" % value)
