"""Looks at a connection's first bytes, and leaves them in the socket."""

import asyncio
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address

from sandlot_worker.gateway.opening import MAX_OPENING_BYTES, HelloReader, Opening, kind_of

_SO_ORIGINAL_DST = 80
# Each look parses all that has come, and a guest could send it a byte at a time.
_MOST_LOOKS = 64
_HELLO_TIMEOUT_S = 30

_hellos = HelloReader()


def original_destination(guest: socket.socket) -> tuple[IPv4Address, int]:
    """Where the guest was going, before nftables redirected it."""
    port, address = struct.unpack("!2xH4s8x", guest.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
    return IPv4Address(address), port


async def peek(guest: socket.socket, patience_s: float) -> Opening:
    data = b""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s) as deadline:
                for _ in range(_MOST_LOOKS):
                    # The socket then counts as readable only once it has more, or has ended.
                    guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(data) + 1)
                    await first_readable(guest)
                    earlier, data = data, guest.recv(MAX_OPENING_BYTES, socket.MSG_PEEK)
                    if (kind := kind_of(data)) in ("http", "other") or data == earlier:
                        break
                    if kind == "tls":
                        if hello := _hellos.read(data):
                            return hello
                        if kind_of(earlier) != "tls":
                            deadline.reschedule(_now() + _HELLO_TIMEOUT_S)
    finally:
        guest.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return Opening(kind_of(data))


def has_spoken(guest: socket.socket) -> bool:
    try:
        guest.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    return True


async def first_readable(*sockets: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    for each in sockets:
        loop.add_reader(each.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        for each in sockets:
            loop.remove_reader(each.fileno())


def _now() -> float:
    return asyncio.get_running_loop().time()
