"""One TCP connection to a guest agent, and timeouts that stop while the VM is paused."""

import asyncio
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandlot_guest import protocol
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_worker.agent.answers import protocol_error

# Much smaller than the guest's output buffer, so that output lost with a connection can be read
# again.
_BUFFER_BYTES = 128 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_FRAMES_PER_TURN = 64


class AgentDisconnected(Exception):
    """The connection broke. The call may or may not have taken effect."""


class AgentUnreachable(AgentDisconnected):
    """No connection was made, so the call has not taken effect."""


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._connecting: asyncio.Task[None] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._closed = False
        self._frames_read = 0
        self.port = 0
        self.agent_version = 0

    @property
    def usable(self) -> bool:
        if self._closed or self._streams is None:
            return False
        reader, writer = self._streams
        return not (reader.at_eof() or writer.is_closing())

    async def connect(self, address: tuple[str, int]) -> None:
        # Connect in a separate task, so that `close` can cancel it.
        self._connecting = asyncio.create_task(self._connect(address))
        self._connecting.add_done_callback(self._close_socket_unless_connected)
        await asyncio.wait([self._connecting])
        if self._connecting.cancelled():
            raise AgentUnreachable("the connection to the agent was closed")
        try:
            self._connecting.result()
        except OSError as error:
            raise AgentUnreachable(f"cannot connect to the agent: {error}") from error

    def send(self, frame: bytes) -> None:
        self._open_streams()[1].write(frame)

    async def drain(self) -> None:
        try:
            await self._open_streams()[1].drain()
        except OSError as error:
            raise AgentDisconnected(f"the connection to the agent broke: {error}") from error

    async def receive(self) -> tuple[int, bytes]:
        self._frames_read += 1
        if self._frames_read % _FRAMES_PER_TURN == 0:
            # Reading buffered frames never yields, and a flood of tiny ones would hog the loop.
            await asyncio.sleep(0)
        if self._closed or self._streams is None:
            raise AgentDisconnected("the connection to the agent was closed")
        reader = self._streams[0]
        try:
            size, version, kind = protocol.HEADER.unpack(
                await reader.readexactly(protocol.HEADER.size)
            )
            if not 1 <= version <= protocol.VERSION:
                raise protocol_error(f"a frame of protocol version {version}")
            self.agent_version = version
            if size > protocol.MAX_ANSWER_BYTES:
                raise protocol_error(f"a frame of {size} bytes")
            return kind, await reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError) as error:
            raise AgentDisconnected("the connection to the agent broke") from error

    def close(self) -> None:
        self._closed = True
        if self._streams:
            self._streams[1].transport.abort()
        elif self._connecting:
            self._connecting.cancel()

    def _open_streams(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._closed or self._streams is None or self._streams[1].is_closing():
            raise AgentDisconnected("the connection to the agent was closed")
        return self._streams

    async def _connect(self, address: tuple[str, int]) -> None:
        sock = self._socket
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        # A reset frees the agent's reader at once, and leaves no socket lingering in the
        # namespace of a VM that is gone.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        # Bound first, so that the port is known before the agent can see the connection.
        sock.bind(("0.0.0.0", 0))
        self.port = sock.getsockname()[1]
        await asyncio.get_running_loop().sock_connect(sock, address)
        self._streams = await asyncio.open_connection(sock=sock, limit=_BUFFER_BYTES)

    def _close_socket_unless_connected(self, _task: asyncio.Task[None]) -> None:
        if self._streams is None:
            self._socket.close()


class Deadlines:
    """Timeouts that do not run while the VM is paused."""

    def __init__(self) -> None:
        self._allowances_s: dict[asyncio.Timeout, float] = {}
        self._suspended = False

    @asynccontextmanager
    async def within(self, allowance_s: float | None) -> AsyncIterator[None]:
        if allowance_s is None:
            yield
            return
        timeout = asyncio.timeout(None if self._suspended else allowance_s)
        try:
            async with timeout:
                self._allowances_s[timeout] = allowance_s
                try:
                    yield
                finally:
                    del self._allowances_s[timeout]
        except TimeoutError:
            if not timeout.expired():
                raise
            message = (
                f"the sandbox's agent did not answer within {allowance_s:g} s; the sandbox may be "
                f"overloaded, or have a firewall that does not accept {protocol.HOST_ADDRESS}"
            )
            raise RequestError(Code.GUEST_ERROR, message) from None

    def suspend(self) -> None:
        self._suspended = True
        for timeout in self._allowances_s:
            if not timeout.expired():
                timeout.reschedule(None)

    def resume(self) -> None:
        """Restarts each timeout from its full length."""
        if not self._suspended:
            return
        self._suspended = False
        for timeout, allowance_s in self._allowances_s.items():
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time() + allowance_s)
