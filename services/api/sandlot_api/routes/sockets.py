"""The WebSocket routes: a command's terminal, and a TCP connection to a port."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Annotated, Any

import msgspec
from litestar import WebSocket, websocket
from litestar.exceptions import WebSocketDisconnect
from litestar.params import Parameter

from sandlot_api import sandbox_client
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller, admit_key, caller_of, key_of
from sandlot_api.http.inputs import Port
from sandlot_api.http.problems import problem_of
from sandlot_api.http.scopes import USE
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls, wire

Socket = WebSocket[Any, Any, Any]

# An error closes the socket with this code plus its HTTP status.
_REFUSED = 4000
# A browser cannot give a WebSocket a header, and URLs end up in logs. So it offers two
# subprotocols: ours, which the answer repeats, and its key behind this prefix.
_SUBPROTOCOL = "sandlot"
_KEY_PREFIX = "key."


@websocket("/sandboxes/{sandbox:str}/commands/{command_id:str}/terminal", opt=USE)
async def terminal(
    socket: Socket,
    sandbox: str,
    command_id: str,
    offset: Annotated[int, Parameter(ge=0, le=2**63 - 1)] = 0,
) -> None:
    async with _accepted(socket) as caller:
        attach = calls.AttachCommand(inputs.command_id(command_id), offset)
        # Use the id from here on, because the name may pass to another sandbox while the socket is
        # open.
        sandbox = (await caller.sandbox(sandbox)).id
        answers = await sandbox_client.call(caller, sandbox, attach)
        async with aclosing(answers), asyncio.TaskGroup() as tasks:
            await socket.send_json({"type": "attached"})
            forwarding = tasks.create_task(_forward_input(socket, caller, sandbox, command_id))
            while not isinstance(answer := await anext(answers), calls.Exit):
                if isinstance(answer, calls.Output):
                    await socket.send_bytes(answer.data)
                elif isinstance(answer, calls.Gap):
                    await socket.send_json({"type": "gap", "size_bytes": answer.size_bytes})
            forwarding.cancel()
        await socket.send_json(
            {"type": "exit", "outcome": answer.outcome, "exit_code": answer.exit_code}
        )


@websocket("/sandboxes/{sandbox:str}/ports/{port:int}/tcp", opt=USE)
async def tcp(socket: Socket, sandbox: str, port: Port) -> None:
    """Carries a TCP connection as binary messages. An empty message closes that direction."""

    async def from_client(sent: asyncio.Queue[bytes]) -> None:
        while True:
            data = await _receive(socket)
            if isinstance(data, str):
                raise inputs.invalid("a message", "must be binary")
            await sent.put(data)

    async def until_empty(sent: asyncio.Queue[bytes]) -> AsyncIterator[bytes]:
        while data := await sent.get():
            yield data

    async with _accepted(socket) as caller:
        sent: asyncio.Queue[bytes] = asyncio.Queue(1)
        answers = await sandbox_client.call(caller, sandbox, calls.Connect(port), until_empty(sent))
        async with aclosing(answers), asyncio.TaskGroup() as tasks:
            await socket.send_json({"type": "connected"})
            reading = tasks.create_task(from_client(sent))
            while not isinstance(answer := await anext(answers), calls.FileEnd):
                await socket.send_bytes(answer.data if isinstance(answer, calls.Chunk) else b"")
            reading.cancel()


@asynccontextmanager
async def _accepted(socket: Socket) -> AsyncIterator[Caller]:
    """Accepts the socket before authenticating, so that an error can be sent as a last message."""
    offered = socket.scope["subprotocols"]
    keys = (each.removeprefix(_KEY_PREFIX) for each in offered if each.startswith(_KEY_PREFIX))
    await socket.accept(_SUBPROTOCOL if _SUBPROTOCOL in offered else None)
    code = 1000
    try:
        await admit_key(socket, next(keys, None) or key_of(socket))
        inputs.check_no_nul(socket)
        async with caller_of(socket).request.until_revoked():
            yield caller_of(socket)
    except* (WebSocketDisconnect, ConnectionError):
        pass
    except* Exception as errors:
        problem = problem_of(errors.exceptions[0])
        code = _REFUSED + problem.status
        with suppress(Exception):
            await socket.send_json({**msgspec.structs.asdict(problem), "type": "error"})
    with suppress(Exception):
        await socket.close(code)


async def _receive(socket: Socket) -> bytes | str:
    message = await socket.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect(detail="the client has gone")
    return data if (data := message.get("bytes")) is not None else message.get("text") or ""


async def _forward_input(socket: Socket, caller: Caller, sandbox: str, command_id: str) -> None:
    while True:
        data = await _receive(socket)
        if isinstance(data, bytes):
            call: calls.Call = calls.SendInput(command_id, secrets.token_hex(8), data)
        else:
            size = inputs.decode(data.encode(), wire.TerminalSize)
            call = calls.Resize(command_id, size)
        try:
            await sandbox_client.send(caller, sandbox, call)
        except RequestError as refusal:
            # Closed input is not an error here: the command's exit will follow.
            if refusal.code != Code.INPUT_CLOSED:
                raise


ROUTES = [terminal, tcp]
