"""The routes of E2B's code interpreter, implemented with our contexts and cells."""

import asyncio
import base64
import codecs
import dataclasses
import json
import re
import signal
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
from litestar import Router, delete, get, post
from litestar.response import Stream

from sandlot_api import sandbox_client
from sandlot_api.e2b import tokens, views
from sandlot_api.e2b.bodies import Json
from sandlot_api.e2b.errors import E2bError, NotRunning, unsupported
from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.open_requests import OpenRequest
from sandlot_api.http.scopes import USE
from sandlot_api.sandbox_client import sessions
from sandlot_api.sandbox_client.cells import CellReader
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime.background import Background
from sandlot_shared.runtime.ids import Kind, new_id

PREFIX = "/interpreter"

_KEEP_ALIVE_S = 5
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_closing = Background()


class Execute(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


class CreateContext(msgspec.Struct):
    cwd: str | None = None
    language: str | None = None


@post("/execute", opt=USE, status_code=200)
async def execute(request: HttpRequest) -> Stream:
    body = await inputs.read_body(request, Execute)
    _check_language(body.language)
    if body.context_id and body.language:
        raise E2bError(400, "give a context or a language, not both")
    caller, sandbox = caller_of(request), tokens.sandbox_of(request)
    inputs.check_env(body.env_vars or {}, "env_vars")
    start = calls.StartCommand(
        id=new_id(Kind.COMMAND, caller.store.region),
        fingerprint="",
        shell=body.code,
        env=views.variables(sandbox) | (body.env_vars or {}),
        session=body.context_id or wire.DEFAULT_CONTEXT,
        is_cell=True,
        attach=True,
    )
    lines = _lines(caller, sandbox.id, start)
    # Until its first line, an error can still be the answer's status.
    await anext(lines)
    return Stream(_kept_alive(lines), media_type="application/x-ndjson")


@post("/contexts", opt=USE, status_code=200)
async def create_context(request: HttpRequest) -> Json:
    body = await inputs.read_body(request, CreateContext)
    _check_language(body.language)
    caller, sandbox_id = caller_of(request), tokens.sandbox_of(request).id
    native = inputs.validated(wire.CreateContext, cwd=body.cwd or None)
    if body.cwd:
        await sandbox_client.collect(
            caller, sandbox_id, calls.MakeFolder(body.cwd.encode()), calls.Entry
        )
    return _described(await sessions.create(caller, sandbox_id, native))


@get("/contexts", opt=USE)
async def list_contexts(request: HttpRequest) -> list[Json]:
    found = await sessions.find(caller_of(request), tokens.sandbox_of(request).id, "context")
    return [_described(each) for each in found]


@post("/contexts/{context_id:str}/restart", opt=USE, status_code=204)
async def restart_context(request: HttpRequest, context_id: str) -> None:
    restart = calls.RestartContext(context_id)
    await sandbox_client.send(caller_of(request), tokens.sandbox_of(request).id, restart)


@delete("/contexts/{context_id:str}", opt=USE)
async def remove_context(request: HttpRequest, context_id: str) -> None:
    close = calls.CloseSession("context", context_id)
    await sandbox_client.send(caller_of(request), tokens.sandbox_of(request).id, close)


def _check_language(language: str | None) -> None:
    if language and language != "python":
        raise unsupported(f"the language {language}")


def _described(context: wire.SessionInfo) -> Json:
    return {"id": context.id, "language": "python", "cwd": context.cwd or ""}


async def _lines(
    caller: Caller, sandbox_id: str, start: calls.StartCommand
) -> AsyncGenerator[Json, None]:
    """Yields an empty line once the cell is accepted. A client's timeout is its hangup."""
    reader, end = CellReader(caller, sandbox_id, start.id), None
    decoders = {name: _Utf8Decoder(errors="replace") for name in ("stdout", "stderr")}
    try:
        async with aclosing(await reader.open(start)) as answers:
            yield {}
            try:
                async for answer in answers:
                    if isinstance(answer, calls.Output):
                        yield _output(answer.stream, decoders[answer.stream].decode(answer.data))
                    elif isinstance(answer, calls.Gap):
                        yield _output(answer.stream, f"\n[{answer.size_bytes} bytes were lost]\n")
                    elif isinstance(answer, calls.Exit):
                        end = answer
            except RequestError as refusal:
                if refusal.code != Code.UNSATISFIABLE:
                    raise
                yield _error(wire.CellError("NoInterpreter", refusal.message))
                return
    finally:
        if end is None:
            _closing.start(_interrupt(caller, sandbox_id, start.id))
    if end is None or end.outcome == "sandbox_lost":
        raise NotRunning
    if end.truncated:
        yield _output("stderr", "\n[part of this cell's results was left out for its size]\n")
    if count := reader.results.execution_count:
        yield {"type": "number_of_executions", "execution_count": count}
    for result in reader.results.results:
        yield _result(result)
    if reader.results.error:
        yield _error(reader.results.error)
    yield {"type": "end_of_execution"}


async def _interrupt(caller: Caller, sandbox_id: str, cell_id: str) -> None:
    # This caller is not tied to the connection, which has closed.
    caller = dataclasses.replace(caller, request=OpenRequest())
    with suppress(RequestError):
        await sandbox_client.send(caller, sandbox_id, calls.SignalCommand(cell_id, signal.SIGKILL))


async def _kept_alive(lines: AsyncGenerator[Json, None]) -> AsyncGenerator[bytes, None]:
    upcoming = asyncio.ensure_future(anext(lines, None))
    try:
        while True:
            line: Json | None = {"type": "keepalive"}
            if (await asyncio.wait([upcoming], timeout=_KEEP_ALIVE_S))[0]:
                if (line := upcoming.result()) is None:
                    return
                upcoming = asyncio.ensure_future(anext(lines, None))
            # Only ASCII, because a client also splits lines at characters such as U+2028.
            yield json.dumps(line).encode() + b"\n"
    finally:
        upcoming.add_done_callback(lambda _: _closing.start(lines.aclose()))
        upcoming.cancel()


def _output(stream: str, text: str) -> Json:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def _error(error: wire.CellError) -> Json:
    texts = {"name": error.name, "value": error.message, "traceback": error.traceback}
    return {"type": "error", **texts}


def _result(result: wire.CellResult) -> Json:
    line: Json = {"type": "result", "is_main_result": result.is_main}
    for name in ("text", "html", "markdown", "latex", "svg", "json", "png", "jpeg", "pdf"):
        if (value := getattr(result, name)) is not None:
            line[name] = base64.b64encode(value).decode() if isinstance(value, bytes) else value
    if quoted := re.fullmatch(r"""(['"])(.*)\1""", result.text or "", re.DOTALL):
        line["text"] = quoted[2]
    if table := result.table:
        columns = zip(*table.rows, strict=False) if table.rows else [()] * len(table.columns)
        line["data"] = dict(zip(table.columns, columns, strict=False))
    extra = dict(result.extra)
    line["javascript"] = extra.pop("application/javascript", None)
    return line | {"extra": extra or None}


ROUTES = [
    Router(
        PREFIX,
        route_handlers=[execute, create_context, list_contexts, restart_context, remove_context],
    )
]
