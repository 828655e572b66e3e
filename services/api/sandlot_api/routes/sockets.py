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

from sandlot_api import inputs, inside
from sandlot_api.caller import Caller, authenticate, caller_of
from sandlot_api.inputs import Port
from sandlot_api.problems import problem_of
from sandlot_shared import calls, wire
from sandlot_shared.errors import Code, Refusal

Socket = WebSocket[Any, Any, Any]

# A refusal closes the socket with this plus its HTTP status.
_REFUSED = 4000


@websocket("/sandboxes/{sandbox:str}/commands/{command_id:str}/terminal")
async def terminal(
    socket: Socket,
    sandbox: str,
    command_id: str,
    offset: Annotated[int, Parameter(ge=0, le=2**63 - 1)] = 0,
) -> None:
    async with _accepted(socket) as caller:
        attach = calls.AttachCommand(inputs.command_id(command_id), offset)
        answers = await inside.call(caller, sandbox, attach)
        async with aclosing(answers), asyncio.TaskGroup() as tasks:
            await socket.send_json({"type": "attached"})
            typing = tasks.create_task(_type(socket, caller, sandbox, command_id))
            while not isinstance(answer := await anext(answers), calls.Exit):
                if isinstance(answer, calls.Output):
                    await socket.send_bytes(answer.data)
                elif isinstance(answer, calls.Gap):
                    await socket.send_json({"type": "gap", "size_bytes": answer.size_bytes})
            typing.cancel()
        await socket.send_json(
            {"type": "exit", "outcome": answer.outcome, "exit_code": answer.exit_code}
        )


@websocket("/sandboxes/{sandbox:str}/ports/{port:int}/tcp")
async def tcp(socket: Socket, sandbox: str, port: Port) -> None:
    """Binary messages both ways. An empty one ends that direction."""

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
        answers = await inside.call(caller, sandbox, calls.Connect(port), until_empty(sent))
        async with aclosing(answers), asyncio.TaskGroup() as tasks:
            await socket.send_json({"type": "connected"})
            reading = tasks.create_task(from_client(sent))
            while not isinstance(answer := await anext(answers), calls.FileEnd):
                await socket.send_bytes(answer.data if isinstance(answer, calls.Chunk) else b"")
            reading.cancel()


@asynccontextmanager
async def _accepted(socket: Socket) -> AsyncIterator[Caller]:
    """Accepted first, so that a refusal can give its reason, as a last message."""
    await socket.accept()
    code = 1000
    try:
        await authenticate(socket)
        inputs.check_no_nul(socket)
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


async def _type(socket: Socket, caller: Caller, sandbox: str, command_id: str) -> None:
    while True:
        data = await _receive(socket)
        if isinstance(data, bytes):
            call: calls.Call = calls.SendInput(command_id, secrets.token_hex(8), data)
        else:
            size = inputs.decode(data.encode(), wire.TerminalSize)
            call = calls.Resize(command_id, size)
        try:
            await inside.do(caller, sandbox, call)
        except Refusal as refusal:
            # Its exit is on its way.
            if refusal.code != Code.INPUT_CLOSED:
                raise


ROUTES = [terminal, tcp]
