"""Calls into one VM's agent."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress

from sandlot_guest import protocol
from sandlot_shared import calls
from sandlot_shared.background import abandon
from sandlot_shared.errors import Code, Refusal
from sandlot_worker.agent import answers, checks, requests
from sandlot_worker.agent.connection import AgentDisconnected, Connection
from sandlot_worker.agent.deadlines import Deadlines

# Generous, since an emulated guest on a crowded host can be starved for seconds.
ANSWER_TIMEOUT_S = 30.0
MAX_CONNECTIONS = 256
# So that visitors to a port leave room for commands.
MAX_TUNNELS = 128
_MAX_IDLE_CONNECTIONS = 4
# While a server does not read, its visitor's hangup waits unseen behind the data.
_TUNNEL_STALL_S = 600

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
        """Set the guest's clock. A hostname also gives it that identity, and by default reseeds."""
        reseed = hostname is not None if reseed is None else reseed
        self._keep(await self._ask(lambda: requests.prepare(hostname, reseed), essential=True))

    async def trust(self, root_certificate: str) -> None:
        self._keep(await self._ask(lambda: requests.trust(root_certificate), essential=True))

    async def sync(self) -> None:
        """The agent serves nothing else until the guest's writes are on its disk."""
        self._keep(await self._ask(requests.sync, essential=True, patient=True))

    async def drop_stale_connections(self) -> None:
        """Have the agent close every connection that is not this client's."""

        def request() -> bytes:
            return requests.drop_stale([connection.port for connection in self._connections])

        self._keep(await self._ask(request, essential=True))

    async def until_none_keeps_awake(self) -> None:
        """Returns once no `keep_awake` command is running."""
        connection = await self._ask(requests.await_rest, essential=True)
        try:
            if not isinstance(answer := await self._receive(connection, None), calls.Done):
                raise answers.unexpected(answer)
        except BaseException:
            self._discard(connection)
            raise
        self._keep(connection)

    async def call(
        self, call: calls.Call, pieces: Pieces | None = None
    ) -> AsyncGenerator[calls.Answer, None]:
        """Yield the call's answers. Raises `Refusal` or `AgentDisconnected`.

        An upload ends with its pieces. A tunnel's has a `Done`, and ends when its caller has gone.
        """
        if isinstance(call, calls.Connect) and len(self._tunnels) >= MAX_TUNNELS:
            raise Refusal(
                Code.TOO_MANY, f"a sandbox's ports serve {MAX_TUNNELS} connections at once"
            )
        request = requests.for_call(call)
        connection = await self._ask(
            lambda: request,
            isinstance(call, calls.SignalCommand),
            patient=isinstance(call, calls.SendInput),
        )
        last: calls.Answer = calls.Done()
        feeding = None
        try:
            if isinstance(call, calls.WriteFile | calls.WriteTree):
                yield calls.Done()
                last = await self._upload(connection, pieces)
            elif check := checks.check_for(call):
                if isinstance(call, calls.Connect):
                    feeding = asyncio.create_task(_feed(connection, pieces))
                    self._tunnels.add(feeding)
                    feeding.add_done_callback(self._tunnels.discard)
                allowance_s = self._silence_allowed_s(call)
                yield calls.Done()
                while not check.is_last(last := await self._receive(connection, allowance_s)):
                    yield last
        except BaseException:
            self._discard(connection)
            raise
        finally:
            if feeding:
                feeding.cancel()
        # Before the last answer, after which a caller need not resume the generator.
        self._keep(connection)
        yield last

    def suspend_deadlines(self) -> None:
        self._deadlines.suspend()

    def resume_deadlines(self) -> None:
        self._deadlines.resume()

    def disconnect(self) -> None:
        """Calls in flight raise `AgentDisconnected`. Later calls connect anew."""
        for connection in self._connections:
            connection.close()
        self._connections.clear()
        self._idle.clear()

    def _silence_allowed_s(self, call: calls.Call) -> float | None:
        match call:
            case calls.StartCommand(timeout_s=None) | calls.AttachCommand(follow=True):
                return None  # A command may rightly be silent for ever.
            case calls.Connect() | calls.WatchFolder() | calls.WatchExits():
                return None
            case calls.RemoveTree() | calls.ListFolder() | calls.KeepWatch():
                return 20 * self._answer_timeout_s
            case calls.StartCommand(timeout_s=timeout_s) if timeout_s is not None:
                return timeout_s + self._answer_timeout_s
        return self._answer_timeout_s

    async def _ask(
        self, request: Callable[[], bytes], essential: bool, patient: bool = False
    ) -> Connection:
        """Send a request and await its `Done`. It is made late, since it may hold the time."""
        connection = await self._acquire(essential)
        try:
            connection.send(request())
            answer = await self._receive(connection, None if patient else self._answer_timeout_s)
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
        # Awaited alongside, so that a full disk ends the upload before its last chunk.
        verdict = asyncio.create_task(self._receive(connection, None))
        size_bytes = 0
        try:
            async for frame in _frames(pieces):
                if verdict.done():
                    raise answers.unexpected(verdict.result())
                length, _, kind = protocol.HEADER.unpack_from(frame)
                size_bytes += length * (kind == protocol.CHUNK)
                connection.send(frame)
                async with self._deadlines.within(self._answer_timeout_s):
                    await connection.drain()
            connection.send(protocol.frame(protocol.DONE))
            async with self._deadlines.within(self._answer_timeout_s):
                answer = await verdict
        finally:
            abandon(verdict)
        checks.check_file_end(answer, size_bytes)
        return answer

    async def _acquire(self, essential: bool) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            if connection.usable:
                return connection
            self._discard(connection)
        # Readers that fill the limit must not keep a kill or a wake from getting through.
        if len(self._connections) >= MAX_CONNECTIONS * (2 if essential else 1):
            raise Refusal(Code.TOO_MANY, f"a sandbox serves {MAX_CONNECTIONS} calls at once")
        try:
            connection = Connection(self._new_socket())
        except OSError as error:
            raise AgentDisconnected(f"cannot open a socket to the agent: {error}") from error
        self._connections.add(connection)
        try:
            async with self._deadlines.within(self._answer_timeout_s):
                await connection.connect(self._address)
        except BaseException:
            self._discard(connection)
            raise
        return connection

    def _keep(self, connection: Connection) -> None:
        if connection.usable and len(self._idle) < _MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            self._discard(connection)

    def _discard(self, connection: Connection) -> None:
        connection.close()
        self._connections.discard(connection)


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
