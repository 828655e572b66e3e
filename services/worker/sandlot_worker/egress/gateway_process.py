"""Starts one gateway process, and exchanges messages and sockets with it."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from sandlot_shared.protocol.link import Link, LinkBroken
from sandlot_worker.egress.gateway import messages
from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.processes import Process

_ANSWER_TIMEOUT_S = 20
_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "SSL_CERT_", "SANDLOT_EGRESS_", "SANDLOT_DATA_DIR")
# Without these, glibc returns each freed buffer to the kernel, and the next one causes page faults.
_KEEPS_BUFFERS = {"MALLOC_MMAP_THRESHOLD_": str(2**20), "MALLOC_TRIM_THRESHOLD_": str(8 * 2**20)}


class GatewayProcess:
    """Messages are queued in order, so they can be sent before the process has started."""

    def __init__(self) -> None:
        self._outbox: asyncio.Queue[tuple[messages.ToGateway, Sequence[socket.socket]]]
        self._outbox = asyncio.Queue()
        self._pings: dict[int, asyncio.Event] = {}
        self._numbers = itertools.count()
        self._process: Process | None = None
        self._ended = False

    def send(self, message: messages.ToGateway, sockets: Sequence[socket.socket] = ()) -> None:
        """Queues the message. The sockets go with it, and the caller must not close them."""
        self._outbox.put_nowait((message, sockets))
        if self._ended:
            self._drop_unsent()

    async def flush(self) -> None:
        """Waits until the gateway has applied all messages so far, or has ended.

        A gateway that does not answer is killed. That is safe, since all its connections close with
        it.
        """
        if self._ended:
            return
        number = next(self._numbers)
        answered = self._pings[number] = asyncio.Event()
        self.send(messages.Ping(number))
        try:
            await asyncio.wait_for(answered.wait(), _ANSWER_TIMEOUT_S)
        except TimeoutError:
            if self._process:
                self._process.kill()
            await answered.wait()
        finally:
            del self._pings[number]

    async def run(self, handle: Callable[[messages.ToWorker], None]) -> None:
        """Returns when the process has ended."""
        channel, their_channel = socket.socketpair()
        handles, their_handles = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with channel, handles:
                with their_channel, their_handles:
                    self._process = _start(their_channel.fileno(), their_handles.fileno())
                handles.setblocking(False)
                link = Link(*await asyncio.open_unix_connection(sock=channel))
                sending = asyncio.create_task(self._send_all(link, handles))
                try:
                    await self._receive_all(link, handle)
                finally:
                    sending.cancel()
                    await asyncio.wait([sending])
                    link.close()
        finally:
            if self._process:
                await in_thread(self._process.end)
            self._ended = True
            self._drop_unsent()
            for answered in self._pings.values():
                answered.set()

    async def _receive_all(self, link: Link, handle: Callable[[messages.ToWorker], None]) -> None:
        with suppress(LinkBroken):
            while True:
                message = await link.receive(messages.TO_WORKER)
                if not isinstance(message, messages.Ping):
                    handle(message)
                elif answered := self._pings.get(message.number):
                    answered.set()

    async def _send_all(self, link: Link, handles: socket.socket) -> None:
        try:
            while True:
                message, sockets = await self._outbox.get()
                try:
                    if sockets:
                        await _send_sockets(handles, sockets)
                finally:
                    _close(sockets)
                await link.send(message)
        except (OSError, LinkBroken):
            link.close()

    def _drop_unsent(self) -> None:
        while not self._outbox.empty():
            _close(self._outbox.get_nowait()[1])


def _start(*fds: int) -> Process:
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "sandlot_worker.egress.gateway", *map(str, fds)],
        env=inherited | _KEEPS_BUFFERS,
        cwd="/",
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
    )
    return Process(child.pid, child)


async def _send_sockets(handles: socket.socket, sockets: Sequence[socket.socket]) -> None:
    while True:
        try:
            socket.send_fds(handles, [b"."], [each.fileno() for each in sockets])
            return
        except BlockingIOError:
            await asyncio.sleep(0.01)


def _close(sockets: Sequence[socket.socket]) -> None:
    for each in sockets:
        each.close()
