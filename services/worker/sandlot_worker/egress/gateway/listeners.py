"""One sandbox's listening sockets for TCP and DNS, with limits on connections and queries."""

import asyncio
import socket
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress

import structlog

from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.wire import Denial
from sandlot_shared.runtime.rate_limit import TokenBucket
from sandlot_worker.egress.gateway import dns, sniff
from sandlot_worker.egress.gateway.connection import GuestConnection
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.tls import Certificates

MAX_CONNECTIONS = 256
QUERIES_PER_S = 100

_DNS_IDLE_S = 10
_MAX_QUERY_BYTES = 4096
# A paused guest answers no keepalive probe, so these also set how long its connections survive a
# pause.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 30, socket.TCP_KEEPCNT: 18}

log = structlog.get_logger()


class Listeners:
    def __init__(
        self, guest: Guest, sockets: list[socket.socket], certificates: Certificates
    ) -> None:
        self.guest = guest
        self._sockets = sockets
        self._certificates = certificates
        self._queries = TokenBucket(QUERIES_PER_S, burst=2 * QUERIES_PER_S)
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: dict[GuestConnection, asyncio.Task[None]] = {}
        self._connection_count = 0
        self._loop = asyncio.get_running_loop()
        tcp, dns_tcp, dns_udp = sockets
        for each in sockets:
            each.setblocking(False)
        self._loop.add_reader(tcp.fileno(), self._accept, tcp, self._serve_tcp)
        self._loop.add_reader(dns_tcp.fileno(), self._accept, dns_tcp, self._answer_stream)
        self._loop.add_reader(dns_udp.fileno(), self._receive_query, dns_udp)

    async def enforce(self, rules: Rules) -> None:
        """Switches to the new rules, and returns once the connections that they deny are closed."""
        self.guest.rules = rules
        await _cancel(
            [task for each, task in self._connections.items() if not each.is_still_allowed()]
        )

    async def close(self) -> None:
        for each in self._sockets:
            self._loop.remove_reader(each.fileno())
            each.close()
        await _cancel(list(self._tasks))

    def _accept(
        self, listener: socket.socket, serve: Callable[[socket.socket], Coroutine[None, None, None]]
    ) -> None:
        try:
            client, _ = listener.accept()
        except OSError:
            return
        if self._connection_count >= MAX_CONNECTIONS:
            with client, suppress(OSError):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                address, port = sniff.original_destination(client)
                rule = f"a sandbox has at most {MAX_CONNECTIONS} connections"
                self.guest.report_denial(Denial(str(address), port, rule))
            return

        def ended(_: object) -> None:
            self._connection_count -= 1
            client.close()

        client.setblocking(False)
        self._connection_count += 1
        self._spawn(serve(client)).add_done_callback(ended)

    async def _serve_tcp(self, client: socket.socket) -> None:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            client.setsockopt(socket.IPPROTO_TCP, option, value)
        connection, task = (
            GuestConnection(self.guest, client, self._certificates),
            asyncio.current_task(),
        )
        assert task is not None
        self._connections[connection] = task
        try:
            await connection.run()
        finally:
            del self._connections[connection]

    def _receive_query(self, listener: socket.socket) -> None:
        async def reply(question: bytes, sender: object) -> None:
            if answer := await dns.answer(self.guest, question, over_udp=True):
                listener.sendto(answer, sender)  # type: ignore[call-overload]

        with suppress(OSError):
            question, sender = listener.recvfrom(_MAX_QUERY_BYTES)
            if self._queries.take():
                self._spawn(reply(question, sender))

    async def _answer_stream(self, client: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=client)
        try:
            while self._queries.take():
                async with asyncio.timeout(_DNS_IDLE_S):
                    question = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                    if (answer := await dns.answer(self.guest, question, over_udp=False)) is None:
                        return
                    writer.write(len(answer).to_bytes(2) + answer)
                    await writer.drain()
        finally:
            writer.transport.abort()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, OSError | EOFError):
            log.error("a guest's connection failed", exc_info=error)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
