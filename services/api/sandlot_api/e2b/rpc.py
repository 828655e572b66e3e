"""The Connect RPC protocol in its JSON form, the only one that E2B's clients use."""

import asyncio
import base64
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from litestar import Response
from litestar.response import Stream

from sandlot_api.e2b import bodies, errors, interruptions, tokens
from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.e2b.errors import E2bError, NotRunning
from sandlot_api.e2b.interruptions import Interrupted
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.background import Background

Messages = AsyncGenerator[Json, None]

_STREAM_TYPE = "application/connect+json"
_HEAD = struct.Struct("!BI")
_MESSAGE, _END = 0, 2
# Large, because a process's input comes in one message, as base64.
_MAX_MESSAGE_BYTES = 32 * wire.MAX_BODY_BYTES
_KEEP_ALIVE_S = 50
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}

_closing = Background()


@dataclass(frozen=True)
class Call:
    caller: Caller
    sandbox: Sandbox
    user: str | None
    timeout_s: float | None


@dataclass(frozen=True)
class Method:
    """An RPC method.

    `handle` takes the call and its message, or with `streams_in` an iterator of messages.
    """

    kind: type[Body]
    handle: Callable[[Call, Any], Awaitable[Json] | Messages]
    keep_alive: Json | None = None
    streams_in: bool = False


def deadline_exceeded() -> E2bError:
    return E2bError(504, "the deadline has passed")


async def serve(request: HttpRequest, methods: Mapping[str, Method], name: str) -> Response[Any]:
    if (method := methods.get(name)) is None:
        raise errors.unsupported(f"the call {name}")
    is_stream = request.headers.get("content-type", "").startswith("application/connect+")
    try:
        if not request.content_type[0].endswith("json"):
            raise errors.unsupported("binary protobuf")
        call = Call(
            caller_of(request), tokens.sandbox_of(request), _user(request), _timeout(request)
        )
        if not is_stream:
            message = bodies.decode(
                await inputs.read_bytes(request, _MAX_MESSAGE_BYTES), method.kind
            )
            if isinstance(answer := method.handle(call, message), AsyncGenerator):
                raise inputs.invalid("Content-Type", f"must be {_STREAM_TYPE}")
            return Response(await answer)
        incoming = (bodies.decode(each, method.kind) async for each in _frames(request, method))
        argument = incoming if method.streams_in else await anext(incoming, None)
        if not method.streams_in and (argument is None or await anext(incoming, None) is not None):
            raise inputs.invalid("the body", "must hold one message")
        if not isinstance(messages := method.handle(call, argument), AsyncGenerator):
            messages = _only(messages)
        # Get the first message before sending the status, because a sandbox that is gone must
        # answer 502.
        first = await anext(messages)
    except Exception as error:
        if isinstance(failure := await interruptions.explain(request, error), NotRunning):
            return errors.respond(failure)
        if interruptions.is_told_by_hangup(request, failure):
            media_type = _STREAM_TYPE if is_stream else "application/json"
            return Stream(_cut_short(request), headers={"content-type": media_type})
        if is_stream:
            return Response(_end(failure), headers={"content-type": _STREAM_TYPE})
        return Response(_error(failure), status_code=failure.status)
    frames = _framed(request, first, messages, method, call)
    return Stream(frames, headers={"content-type": _STREAM_TYPE})


async def _cut_short(request: HttpRequest) -> AsyncGenerator[bytes, None]:
    """The answer begins before it breaks off, or a client might send its call again."""
    yield b""
    await caller_of(request).request.break_off()


async def _only(answer: Awaitable[Json]) -> Messages:
    yield await answer


async def _framed(
    request: HttpRequest, first: Json, rest: Messages, method: Method, call: Call
) -> AsyncGenerator[bytes, None]:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (call.timeout_s or float("inf"))
    # One client's socket times out at the deadline unless data has arrived, so send keepalives well
    # before it.
    idle_s = min(_KEEP_ALIVE_S, (call.timeout_s or float("inf")) / 2.5)
    upcoming = asyncio.ensure_future(anext(rest, None))
    try:
        yield _frame(_MESSAGE, first)
        while (left_s := deadline - loop.time()) > 0:
            if not (await asyncio.wait([upcoming], timeout=min(idle_s, left_s)))[0]:
                if method.keep_alive:
                    yield _frame(_MESSAGE, method.keep_alive)
            elif (message := upcoming.result()) is None:
                yield _frame(_END, {})
                return
            else:
                upcoming = asyncio.ensure_future(anext(rest, None))
                yield _frame(_MESSAGE, message)
        raise deadline_exceeded()
    except Exception as error:
        failure = await interruptions.explain(request, error)
        if interruptions.is_told_by_hangup(request, failure):
            await call.caller.request.break_off()
        yield _end(failure)
    finally:
        upcoming.add_done_callback(lambda _: _closing.start(rest.aclose()))
        upcoming.cancel()


async def _frames(request: HttpRequest, method: Method) -> AsyncIterator[bytes]:
    unread, opened = bytearray(), caller_of(request).request
    # An input stream has no minimum rate, because it is silent for as long as nobody types.
    async for chunk in (
        request.stream() if method.streams_in else inputs.with_min_rate(request.stream())
    ):
        unread += chunk
        opened.buffer(len(chunk))
        while len(unread) >= _HEAD.size:
            flags, size = _HEAD.unpack_from(unread)
            if flags != _MESSAGE or size > _MAX_MESSAGE_BYTES:
                raise inputs.invalid("a message", "is compressed or too large")
            if len(unread) < (end := _HEAD.size + size):
                break
            yield bytes(unread[_HEAD.size : end])
            del unread[:end]
            if method.streams_in:
                opened.buffer(-end)
    if unread:
        raise inputs.invalid("the body", "ends within a message")


def _user(request: HttpRequest) -> str | None:
    try:
        encoded = request.headers.get("authorization", "").partition(" ")[2]
        return base64.b64decode(encoded).decode().partition(":")[0] or None
    except ValueError:
        raise E2bError(401, "Authorization must be Basic, with a user's name") from None


def _timeout(request: HttpRequest) -> float | None:
    text = request.headers.get("connect-timeout-ms", "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise inputs.invalid("Connect-Timeout-Ms", "must be a number of up to 10 digits")
    return int(text) / 1000 or None


def _frame(flags: int, message: Json) -> bytes:
    payload = msgspec.json.encode(message)
    return _HEAD.pack(flags, len(payload)) + payload


def _end(error: E2bError) -> bytes:
    return _frame(_END, {"error": _error(error)})


def _error(error: E2bError) -> Json:
    code = "aborted" if isinstance(error, Interrupted) else _CODES.get(error.status, "internal")
    return {"code": code, "message": error.message}
