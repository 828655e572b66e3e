"""The code interpreter's cells. A cell's id is a command's, so a command's routes take it too."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from litestar import Response, get, post
from litestar.openapi import ResponseSpec
from msgspec.structs import asdict

from sandlot_api.http import inputs, sse
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, LastEventId, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import USE
from sandlot_api.routes import commands
from sandlot_api.sandbox_client.cells import CellReader
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime.ids import Kind

_CELLS = "/sandboxes/{sandbox:str}/cells"
_ENDED = {200: ResponseSpec(wire.Cell, description="With `wait`: the cell has ended.")}


@post(_CELLS, opt=USE, operation_class=takes(wire.RunCode), responses=_ENDED)
async def run_code(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Response[wire.Cell]:
    """With `Accept: text/event-stream`, the answer is the cell's events."""
    caller, streamed = caller_of(request), sse.wanted(request)
    body = await inputs.read_body(request, wire.RunCode)
    inputs.check_env(body.env)
    start = calls.StartCommand(
        id=await caller.id_in(sandbox, Kind.COMMAND, idempotency_key),
        fingerprint=caller.fingerprint(body),
        shell=body.code,
        env=body.env,
        timeout_s=body.timeout_s,
        session=body.context,
        is_cell=True,
        attach=streamed or bool(wait),
    )
    reader = await _reader(request, sandbox, start.id)
    answers = await reader.open(start)
    if streamed:
        return sse.respond(_with_results(reader, commands.events(start.id, answers, 0, 0)))
    if not wait:
        await answers.aclose()
        return Response(wire.Cell(id=start.id), status_code=201)
    async with aclosing(answers), caller.request.while_connected():
        cell = _cell(await commands.collect(start.id, answers, wait), reader)
    return Response(cell, status_code=200 if cell.outcome else 201)


@get(_CELLS + "/{cell_id:str}", opt=USE)
async def get_cell(
    request: HttpRequest, sandbox: str, cell_id: str, wait: Wait = None
) -> wire.Cell:
    reader = await _reader(request, sandbox, cell_id)
    answers = await reader.open(calls.AttachCommand(cell_id, follow=bool(wait)))
    return _cell(await commands.collect(cell_id, answers, wait or None), reader)


@get(_CELLS + "/{cell_id:str}/events", opt=USE, media_type=sse.MEDIA_TYPE)
async def stream_cell(
    request: HttpRequest, sandbox: str, cell_id: str, last_event_id: LastEventId = None
) -> Response[str]:
    """A command's events, with `results` just before `exit`."""
    offsets = commands.offsets_of(last_event_id)
    reader = await _reader(request, sandbox, cell_id)
    answers = await reader.open(calls.AttachCommand(cell_id, *offsets))
    return sse.respond(_with_results(reader, commands.events(cell_id, answers, *offsets)))


async def _reader(request: HttpRequest, sandbox: str, cell_id: str) -> CellReader:
    caller = caller_of(request)
    # Go by its id, because its name may pass to another sandbox before the results are read.
    return CellReader(caller, (await caller.sandbox(sandbox)).id, inputs.command_id(cell_id))


def _cell(command: wire.Command, reader: CellReader) -> wire.Cell:
    return wire.Cell(**asdict(command), **asdict(reader.results))


async def _with_results(reader: CellReader, frames: sse.Frames) -> AsyncGenerator[bytes, None]:
    async with aclosing(frames):
        async for frame in frames:
            if isinstance(frame, sse.Last):
                yield sse.frame("results", reader.results)
            yield frame


ROUTES = [run_code, get_cell, stream_cell]
