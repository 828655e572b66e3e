"""Commands inside a sandbox."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import TypeVar

from litestar import Response, get, post
from litestar.openapi import ResponseSpec

from sandlot_api import inputs, inside, sse
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, LastEventId, Wait
from sandlot_api.openapi import takes
from sandlot_shared import calls, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.ids import Kind, derived_id, is_id, new_id

# Of each stream, in an answer that is not streamed.
MAX_TEXT_BYTES = 1024 * 1024

T = TypeVar("T")

_ENDED = {200: ResponseSpec(wire.Command, description="With `wait`: the command has ended.")}


@post("/sandboxes/{sandbox:str}/commands", operation_class=takes(wire.RunCommand), responses=_ENDED)
async def run_command(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Response[wire.Command]:
    """With `Accept: text/event-stream`, the answer is the command's events."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.RunCommand)
    inputs.check_command(body)
    region, streamed = caller.store.region, sse.wanted(request)
    # The guest starts each id once, so a key needs no record of ours.
    command_id = (
        derived_id(Kind.COMMAND, region, caller.tenant_id, idempotency_key)
        if idempotency_key
        else new_id(Kind.COMMAND, region)
    )
    start = calls.StartCommand(
        id=command_id,
        fingerprint=caller.fingerprint(body),
        shell=body.shell,
        argv=[""] if body.shell is None and body.argv is None else body.argv,
        cwd=body.cwd,
        user=body.user,
        env=body.env,
        timeout_s=body.timeout_s,
        stdin=body.stdin.encode() if isinstance(body.stdin, str) else None,
        open_input=body.stdin is True,
        terminal=wire.TerminalSize() if body.pty is True else body.pty or None,
        keep_awake=body.keep_awake,
        attach=streamed or bool(wait),
    )
    answers = await inside.call(caller, sandbox, start)
    if streamed:
        return sse.respond(_events(command_id, answers, 0, 0))
    if not wait:
        await answers.aclose()
        return Response(wire.Command(id=command_id), status_code=201)
    command = await _while_connected(request, _collect(command_id, answers, wait))
    return Response(command, status_code=200 if command.outcome else 201)


@get("/sandboxes/{sandbox:str}/commands/{command_id:str}")
async def get_command(
    request: HttpRequest, sandbox: str, command_id: str, wait: Wait = None
) -> wire.Command:
    attach = calls.AttachCommand(inputs.command_id(command_id), follow=bool(wait))
    answers = await inside.call(caller_of(request), sandbox, attach)
    return await _while_connected(request, _collect(command_id, answers, wait or None))


@get("/sandboxes/{sandbox:str}/commands/{command_id:str}/events", media_type=sse.MEDIA_TYPE)
async def stream_command(
    request: HttpRequest, sandbox: str, command_id: str, last_event_id: LastEventId = None
) -> Response[str]:
    """The events `started`, then `stdout`, `stderr` and `gap`, then `exit`."""
    offsets = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", last_event_id or "0-0")
    if offsets is None:
        raise inputs.invalid("Last-Event-ID", "is not one that this stream gave out")
    stdout_offset, stderr_offset = int(offsets[1]), int(offsets[2])
    attach = calls.AttachCommand(inputs.command_id(command_id), stdout_offset, stderr_offset)
    answers = await inside.call(caller_of(request), sandbox, attach)
    return sse.respond(_events(command_id, answers, stdout_offset, stderr_offset))


@post(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/signal",
    operation_class=takes(wire.SignalCommand),
    status_code=204,
)
async def signal_command(
    request: HttpRequest, sandbox: str, command_id: str, idempotency_key: IdempotencyKey = None
) -> None:
    """Signals the command and every process that it started."""
    body = await inputs.read_body(request, wire.SignalCommand)
    signal = calls.SignalCommand(inputs.command_id(command_id), body.signal, idempotency_key)
    await inside.do(caller_of(request), sandbox, signal)


@post(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/input",
    operation_class=takes(bytes),
    status_code=204,
)
async def send_input(
    request: HttpRequest,
    sandbox: str,
    command_id: str,
    close: bool = False,
    idempotency_key: IdempotencyKey = None,
) -> None:
    """Answers once the command has room for the body. `close` then ends its input."""
    key = idempotency_key or secrets.token_hex(8)
    send = calls.SendInput(
        inputs.command_id(command_id), key, await inputs.read_bytes(request), close
    )
    await _while_connected(request, inside.do(caller_of(request), sandbox, send))


@post(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/resize",
    operation_class=takes(wire.TerminalSize),
    status_code=204,
)
async def resize_terminal(request: HttpRequest, sandbox: str, command_id: str) -> None:
    size = await inputs.read_body(request, wire.TerminalSize)
    await inside.do(caller_of(request), sandbox, calls.Resize(inputs.command_id(command_id), size))


@get("/sandboxes/{sandbox:str}/commands")
async def list_commands(request: HttpRequest, sandbox: str) -> wire.Page[wire.CommandInfo]:
    """Those that run, and those that have ended and are remembered, oldest first."""
    found = await inside.collect(
        caller_of(request), sandbox, calls.ListCommands(), calls.CommandFacts
    )
    return wire.Page([_info(each) for each in found if is_id(each.id, Kind.COMMAND)], None)


def _info(facts: calls.CommandFacts) -> wire.CommandInfo:
    return wire.CommandInfo(
        id=facts.id,
        pid=facts.pid,
        user=facts.user,
        argv=facts.argv,
        pty=facts.pty,
        started_at=datetime.fromtimestamp(facts.started_ns / 1e9, UTC),
        outcome=facts.end.outcome if facts.end else None,
        exit_code=facts.end.exit_code if facts.end else None,
    )


async def _events(
    command_id: str, answers: inside.Answers, stdout_offset: int, stderr_offset: int
) -> AsyncGenerator[bytes, None]:
    offsets = {"stdout": stdout_offset, "stderr": stderr_offset}
    async with aclosing(answers):
        yield sse.frame("started", wire.CommandStarted(command_id))
        async for answer in answers:
            if isinstance(answer, calls.Output):
                offsets[answer.stream] = answer.offset + len(answer.data)
                output = wire.CommandOutput(answer.offset, answer.data)
                yield sse.frame(answer.stream, output, "{stdout}-{stderr}".format(**offsets))
            elif isinstance(answer, calls.Gap):
                offsets[answer.stream] = answer.offset + answer.size_bytes
                gap = wire.CommandGap(answer.stream, answer.offset, answer.size_bytes)
                yield sse.frame("gap", gap, "{stdout}-{stderr}".format(**offsets))
            elif isinstance(answer, calls.Exit):
                end = wire.CommandExit(answer.outcome, answer.exit_code, answer.denied)
                yield sse.Last(sse.frame("exit", end))
                return


async def _while_connected(request: HttpRequest, collecting: Coroutine[None, None, T]) -> T:
    """An abandoned wait would otherwise hold one of the guest's connections to its end."""
    work, watch = asyncio.create_task(collecting), asyncio.create_task(sse.hangup(request.receive))
    try:
        await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise Refusal(Code.UNAVAILABLE, "the client has gone")
        return work.result()
    finally:
        work.cancel()
        watch.cancel()


async def _collect(command_id: str, answers: inside.Answers, wait_s: float | None) -> wire.Command:
    command = wire.Command(id=command_id)
    tails = {"stdout": bytearray(), "stderr": bytearray()}
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s), aclosing(answers):
            async for answer in answers:
                if isinstance(answer, calls.Output):
                    tail = tails[answer.stream]
                    tail += answer.data
                    command.truncated |= len(tail) > MAX_TEXT_BYTES
                    del tail[:-MAX_TEXT_BYTES]
                elif isinstance(answer, calls.Gap):
                    command.truncated = True
                    tails[answer.stream].clear()
                else:
                    if isinstance(answer, calls.Exit):
                        command.outcome, command.exit_code = answer.outcome, answer.exit_code
                        command.denied = answer.denied
                    break
    command.stdout = tails["stdout"].decode(errors="replace")
    command.stderr = tails["stderr"].decode(errors="replace")
    return command


ROUTES = [
    run_command,
    get_command,
    stream_command,
    signal_command,
    send_input,
    resize_terminal,
    list_commands,
]
