"""Makes calls to one VM's guest agent, over a small pool of connections."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress

from sandlot_guest import protocol
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.layers import Range
from sandlot_shared.runtime.background import abandon
from sandlot_worker.agent import answers, requests, unused
from sandlot_worker.agent.connection import (
    AgentDisconnected,
    AgentUnreachable,
    Connection,
    Deadlines,
)

# Generous, since an emulated guest on a crowded host can be starved for seconds.
ANSWER_TIMEOUT_S = 30.0
MAX_CONNECTIONS = 256
# Below `MAX_CONNECTIONS`, so that connections to ports leave room for commands.
MAX_TUNNELS = 128
_MAX_IDLE_CONNECTIONS = 4
# While a server in the guest does not read, a client's disconnect is stuck behind its data. Close
# such a tunnel after this long.
_TUNNEL_STALL_S = 600
# Work that grows with the guest's files, such as a sync, gets this many times the usual timeout.
_LONG_WAIT = 20

Pieces = AsyncIterator[bytes | calls.Entry | calls.Done]


class AgentClient:
    """Each call has a connection to itself, so that one slow reader holds up no other.

    `new_socket` gives an unconnected, non-blocking TCP socket in the VM's network namespace.
    """

    def __init__(
        self,
        new_socket: Callable[[], socket.socket],
        *,
        address: tuple[str, int] = (protocol.GUEST_ADDRESS, protocol.AGENT_PORT),
        answer_timeout_s: float = ANSWER_TIMEOUT_S,
    ) -> None:
        self._new_socket = new_socket
        self._address = address
        self._answer_timeout_s = answer_timeout_s
        self._deadlines = Deadlines()
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []
        self._tunnels: set[asyncio.Task[None]] = set()

    async def prepare(self, hostname: str | None, *, reseed: bool | None = None) -> None:
        """Sets the guest's clock.

        With a hostname, it also sets that name and the machine id, and by default reseeds the
        guest's random number generator.
        """
        reseed = hostname is not None if reseed is None else reseed
        self._release(
            await self._request(lambda: requests.prepare(hostname, reseed), essential=True)
        )

    async def trust(self, root_certificate: str) -> None:
        """Adds a root certificate to the guest's trust store."""
        self._release(await self._request(lambda: requests.trust(root_certificate), essential=True))

    async def sync(self) -> None:
        """Flushes the guest's writes to its disk. The agent serves nothing else meanwhile."""
        await self._work_on_disk(requests.sync())

    async def mount_volume(self, drive: int, size_bytes: int, path: str, read_only: bool) -> None:
        """Does nothing if the spare drive with this number is mounted already."""
        await self._work_on_disk(requests.mount_volume(drive, size_bytes, path, read_only))

    async def flush_volume(self, drive: int) -> None:
        await self._work_on_disk(requests.flush_volume(drive))

    async def grow_disk(self, size_bytes: int) -> None:
        """Grows the root file system, once the guest sees that its disk has this size."""
        await self._work_on_disk(requests.grow_disk(size_bytes))

    async def find_unused(self, spans: list[Range], drive: int | None = None) -> unused.Unused:
        """The free blocks in these spans of the root disk or a drive, and where free pages are."""
        connection = await self._request(lambda: requests.find_unused(spans, drive), essential=True)
        try:
            async with self._deadlines.within(self._answer_timeout_s):
                found = unused.decode(*await connection.receive())
        except BaseException:
            self._discard(connection)
            raise
        self._release(connection)
        return found

    async def report_free_pages(self, is_on: bool) -> None:
        request = requests.report_free_pages(is_on)
        self._release(await self._request(lambda: request, essential=True))

    async def drop_stale_connections(self) -> None:
        """Has the agent close all connections but this client's, such as those from a snapshot."""

        def request() -> bytes:
            return requests.drop_stale([connection.port for connection in self._connections])

        self._release(await self._request(request, essential=True))

    async def until_none_keeps_awake(self) -> None:
        """Returns once no `keep_awake` command is running."""
        connection = await self._request(requests.await_rest, essential=True)
        try:
            if not isinstance(answer := await self._receive(connection, None), calls.Done):
                raise answers.unexpected(answer)
        except BaseException:
            self._discard(connection)
            raise
        self._release(connection)

    async def call(
        self, call: calls.Call, pieces: Pieces | None = None
    ) -> AsyncGenerator[calls.Answer, None]:
        """Yields the call's answers. Raises `RequestError` or `AgentDisconnected`.

        `pieces` is the data to send. An upload ends when they do. In a tunnel, `Done` is a
        half-close, and the pieces end when the caller has disconnected.
        """
        if isinstance(call, calls.Connect) and len(self._tunnels) >= MAX_TUNNELS:
            raise RequestError(
                Code.TOO_MANY, f"a sandbox's ports serve {MAX_TUNNELS} connections at once"
            )
        request = requests.for_call(call)
        connection = await self._request(
            lambda: request,
            isinstance(call, calls.SignalCommand),
            waits=_first_answer_waits(call),
        )
        last: calls.Answer = calls.Done()
        feeding = None
        try:
            if isinstance(call, calls.WriteFile | calls.WriteTree):
                yield calls.Done()
                last = await self._upload(connection, pieces)
            elif check := answers.check_for(call):
                if isinstance(call, calls.Connect):
                    feeding = asyncio.create_task(_feed(connection, pieces))
                    self._tunnels.add(feeding)
                    feeding.add_done_callback(self._tunnels.discard)
                allowance_s = self._idle_timeout_s(call)
                yield calls.Done()
                while not check.is_last(last := await self._receive(connection, allowance_s)):
                    yield last
        except BaseException:
            self._discard(connection)
            raise
        finally:
            if feeding:
                feeding.cancel()
        # Release the connection before the last yield, since the caller may never resume the
        # generator.
        self._release(connection)
        if isinstance(call, calls.Changing) and connection.agent_version < protocol.DURABLE_SINCE:
            await self.sync()
        yield last

    def suspend_deadlines(self) -> None:
        self._deadlines.suspend()

    def resume_deadlines(self) -> None:
        self._deadlines.resume()

    def disconnect(self) -> None:
        """Calls in flight raise `AgentDisconnected`. Later calls connect again."""
        for connection in self._connections:
            connection.close()
        self._connections.clear()
        self._idle.clear()

    async def _work_on_disk(self, request: bytes) -> None:
        self._release(await self._request(lambda: request, essential=True, waits=_LONG_WAIT))

    def _idle_timeout_s(self, call: calls.Call) -> float | None:
        match call:
            case calls.StartCommand(timeout_s=None) | calls.AttachCommand(follow=True):
                # A command may be silent for ever.
                return None
            case calls.Connect() | calls.WatchFolder() | calls.WatchExits():
                return None
            case _ if isinstance(call, calls.Changing | calls.ListFolder | calls.KeepWatch):
                return _LONG_WAIT * self._answer_timeout_s
            case calls.StartCommand(timeout_s=timeout_s) if timeout_s is not None:
                # Doubled, because the agent's timeout leaves out time in which a busy host starves
                # the guest.
                grace_s = protocol.INTERRUPT_GRACE_S if call.session else 0
                return 2 * (timeout_s + grace_s) + self._answer_timeout_s
        return self._answer_timeout_s

    async def _request(
        self, request: Callable[[], bytes], essential: bool, waits: int | None = 1
    ) -> Connection:
        """Sends a request and waits for its first `Done`.

        `request` is called only once there is a connection, because the frame may hold the current
        time.
        """
        connection = await self._acquire(essential)
        try:
            connection.send(request())
            answer = await self._receive(connection, waits and waits * self._answer_timeout_s)
            if not isinstance(answer, calls.Done):
                raise answers.unexpected(answer)
        except BaseException:
            self._discard(connection)
            raise
        return connection

    async def _receive(self, connection: Connection, allowance_s: float | None) -> calls.Answer:
        async with self._deadlines.within(allowance_s):
            return answers.decode(*await connection.receive())

    async def _upload(self, connection: Connection, pieces: Pieces | None) -> calls.Answer:
        # Read the answer while sending, so that a full disk ends the upload early.
        outcome = asyncio.create_task(self._receive(connection, None))
        size_bytes = 0
        try:
            async for frame in _frames(pieces):
                if outcome.done():
                    raise answers.unexpected(outcome.result())
                length, _, kind = protocol.HEADER.unpack_from(frame)
                size_bytes += length * (kind == protocol.CHUNK)
                connection.send(frame)
                async with self._deadlines.within(self._answer_timeout_s):
                    await connection.drain()
            connection.send(protocol.frame(protocol.DONE))
            async with self._deadlines.within(_LONG_WAIT * self._answer_timeout_s):
                answer = await outcome
        finally:
            abandon(outcome)
        answers.check_file_end(answer, size_bytes)
        return answer

    async def _acquire(self, essential: bool) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            if connection.usable:
                return connection
            self._discard(connection)
        # Essential calls have a higher limit, so that readers cannot block a kill or a wake.
        if len(self._connections) >= MAX_CONNECTIONS * (2 if essential else 1):
            raise RequestError(Code.TOO_MANY, f"a sandbox serves {MAX_CONNECTIONS} calls at once")
        try:
            connection = Connection(self._new_socket())
        except OSError as error:
            raise AgentUnreachable(f"cannot open a socket to the agent: {error}") from error
        self._connections.add(connection)
        try:
            async with self._deadlines.within(self._answer_timeout_s):
                await connection.connect(self._address)
        except BaseException:
            self._discard(connection)
            raise
        return connection

    def _release(self, connection: Connection) -> None:
        if connection.usable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            self._discard(connection)

    def _discard(self, connection: Connection) -> None:
        connection.close()
        self._connections.discard(connection)


def _first_answer_waits(call: calls.Call) -> int | None:
    if isinstance(call, calls.SendInput):
        return None  # The command may take for ever to read.
    return _LONG_WAIT if isinstance(call, calls.Changing) else 1


async def _frames(pieces: Pieces | None) -> AsyncIterator[bytes]:
    if pieces is not None:
        async for piece in pieces:
            if isinstance(piece, calls.Done):
                yield protocol.frame(protocol.DONE)
            else:
                for frame in requests.for_piece(piece):
                    yield frame


async def _feed(connection: Connection, pieces: Pieces | None) -> None:
    with suppress(AgentDisconnected, TimeoutError):
        async for frame in _frames(pieces):
            connection.send(frame)
            async with asyncio.timeout(_TUNNEL_STALL_S):
                await connection.drain()
    connection.close()
