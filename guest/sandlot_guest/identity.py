"""Sets the clock, entropy, hostname and machine id after a boot, a restore or a pause."""

import fcntl
import os
import socket
import struct
import time
from contextlib import suppress

from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.protocol import GUEST_ADDRESS

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
# Tells the agent's line of /etc/hosts from those that users add for the same address.
_OWN_LINE = b"\t# this sandbox"
_LARGEST_HOSTS_BYTES = 1024 * 1024


class Identity:
    def __init__(self) -> None:
        self._random = os.open("/dev/urandom", os.O_RDONLY)

    def prepare(self, connection: Connection, fields: list[bytes]) -> None:
        time_ns, hostname, machine_id, entropy = fields
        time.clock_settime_ns(time.CLOCK_REALTIME, int(time_ns))
        if entropy:
            credit = struct.pack("ii", len(entropy) * 8, len(entropy))
            fcntl.ioctl(self._random, _RNDADDENTROPY, credit + entropy)
            # Without a reseed, every clone would keep the snapshot's generator key for a minute.
            fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        if hostname:
            socket.sethostname(hostname.decode())
        # Answer first and write the files meanwhile. The next request still waits for them.
        connection.send(DONE_FRAME)
        if hostname:
            _overwrite(b"/etc/hostname", hostname + b"\n")
            _overwrite(b"/etc/machine-id", machine_id + b"\n")
            if hosts := _hosts_with(hostname):
                _overwrite(b"/etc/hosts", hosts)


def _hosts_with(hostname: bytes) -> bytes | None:
    """/etc/hosts with this hostname added, because sudo stalls on one that is not listed.

    Returns None if the file is so large that the agent could stall or run out of memory.
    """
    text = b"127.0.0.1\tlocalhost\n"
    with suppress(OSError):
        fd = os.open(b"/etc/hosts", os.O_RDONLY | os.O_NONBLOCK)
        try:
            if (size := os.fstat(fd).st_size) > _LARGEST_HOSTS_BYTES:
                return None
            text = os.read(fd, size)
        finally:
            os.close(fd)
    lines = [line for line in text.splitlines() if not line.endswith(_OWN_LINE)]
    return b"\n".join([*lines, b"%b\t%b%b\n" % (GUEST_ADDRESS.encode(), hostname, _OWN_LINE)])


def _overwrite(path: bytes, text: bytes) -> None:
    """Overwrites in place, which needs no new block.

    Errors are ignored, because a full or read-only disk must not fail a restore.
    """
    with suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644)
        try:
            os.write(fd, text)
            if os.lseek(fd, 0, os.SEEK_END) > len(text):
                os.ftruncate(fd, len(text))
        finally:
            os.close(fd)
