"""A client of QEMU's machine protocol: JSON lines on a Unix socket."""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import msgspec

from sandlot_worker.microvm.vmm.interface import VmmError

# Lines are limited in size, because a guest may have compromised its VMM. The longest real one is
# the console's tail.
_MAX_LINE_BYTES = 256 * 1024

EventHandler = Callable[[str, dict[str, Any]], None]


class _Error(msgspec.Struct):
    desc: str


class _Message(msgspec.Struct):
    id: int | None = None
    result: Any = msgspec.field(name="return", default=None)
    error: _Error | None = None
    event: str | None = None
    data: dict[str, Any] = {}


_decoder = msgspec.json.Decoder(_Message)


def listen(path: Path) -> socket.socket:
    """A socket for QEMU to inherit. A client can connect before QEMU has started."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _short_address(path) as address:
            listener.bind(address)
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


@contextmanager
def _short_address(path: Path) -> Iterator[str]:
    """A socket's address holds 107 bytes, and a data folder's path may be longer."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Qmp(asyncio.Protocol):
    def __init__(self, on_event: EventHandler, on_close: Callable[[], None]) -> None:
        self._on_event = on_event
        self._on_close = on_close
        self._transport: asyncio.Transport | None = None
        self._unread = b""
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[_Message | None]] = {}

    async def connect(self, path: Path) -> None:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with _short_address(path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise VmmError(f"QEMU does not take connections: {error}") from error
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=connection)
        await self.execute("qmp_capabilities")

    async def execute(self, command: str, **arguments: object) -> Any:
        if self._transport is None or self._transport.is_closing():
            raise VmmError("QEMU is gone")
        number = next(self._ids)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        # QEMU reads one byte in each turn of its loop, so empty arguments are left out.
        request = {"execute": command, "id": number} | (
            {"arguments": arguments} if arguments else {}
        )
        self._transport.write(msgspec.json.encode(request))
        try:
            message = await answer
        finally:
            del self._waiting[number]
        if message is None:
            raise VmmError("QEMU is gone")
        if message.error:
            raise VmmError(f"QEMU refused {command}: {message.error.desc}")
        return message.result

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _MAX_LINE_BYTES:
            self.close()
        for line in lines:
            try:
                message = _decoder.decode(line)
            except msgspec.DecodeError:
                self.close()
                return
            if message.event:
                self._on_event(message.event, message.data)
            elif message.id in self._waiting and not self._waiting[message.id].done():
                self._waiting[message.id].set_result(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(None)
        self._on_close()
