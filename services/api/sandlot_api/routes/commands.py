"""Commands inside a sandbox."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Literal

from litestar import Response, get, post
from litestar.openapi import ResponseSpec
from litestar.params import Parameter, QueryParameter

from sandlot_api import sandbox_client
from sandlot_api.http import cursors, inputs, sse
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, LastEventId, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import USE
from sandlot_api.usecases import record
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.log.usage import parse_moment
from sandlot_shared.store.state.record import reading

# The limit for each of stdout and stderr, in a response that is not streamed.
MAX_TEXT_BYTES = 1024 * 1024

_Source = Annotated[
    wire.CommandSource | None, Parameter(description="By default the record, if there is one.")
]
_Ids = Annotated[
    list[str] | None,
    QueryParameter(name="id", max_items=wire.MAX_COMMAND_IDS, description="Only these."),
]
_Limit = Annotated[
    int | None, Parameter(ge=1, le=1000, description="For a record, 1000 if left out.")
]
_Since = Annotated[
    str | None, Parameter(description="Only those that run, or have changed since this time.")
]
_ENDED = {200: ResponseSpec(wire.Command, description="With `wait`: the command has ended.")}
_MORE_MEMORY = (
    "POST /v1/sandboxes/{id}/resize with a larger memory_mib and restart: true gives the sandbox "
    "more memory, and keeps its files"
)


@post(
    "/sandboxes/{sandbox:str}/commands",
    opt=USE,
    operation_class=takes(wire.RunCommand),
    responses=_ENDED,
)
async def run_command(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Response[wire.Command]:
    """With `Accept: text/event-stream`, the answer is the command's events."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.RunCommand)
    inputs.check_command(body)
    command_id = await caller.id_in(sandbox, Kind.COMMAND, idempotency_key)
    streamed = sse.wanted(request)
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
        session=body.session,
        service=body.service,
        attach=streamed or bool(wait),
    )
    answers = await sandbox_client.call(caller, sandbox, start)
    if streamed:
        return sse.respond(events(command_id, answers, 0, 0))
    if not wait:
        await answers.aclose()
        return Response(wire.Command(id=command_id), status_code=201)
    # An abandoned wait would otherwise hold one of the guest's connections until the command ends.
    async with aclosing(answers), caller.request.while_connected():
        command = await collect(command_id, answers, wait)
    return Response(command, status_code=200 if command.outcome else 201)


@get("/sandboxes/{sandbox:str}/commands/{command_id:str}", opt=USE)
async def get_command(
    request: HttpRequest, sandbox: str, command_id: str, wait: Wait = None
) -> wire.Command:
    """The record answers for a command that has ended, unless the guest can tell more."""
    caller = caller_of(request)
    attach = calls.AttachCommand(inputs.command_id(command_id), follow=bool(wait))
    found = await caller.sandbox(sandbox)
    if found.spec.record and found.state != "running":
        recorded = await _recorded(caller, found, command_id)
        if recorded and not (recorded.truncated and found.state == "suspended"):
            return recorded
    answers = await sandbox_client.call(caller, found.id, attach)
    command = await collect(command_id, answers, wait or None)
    if found.spec.record and command.truncated and not (command.stdout or command.stderr):
        return await _recorded(caller, found, command_id) or command
    return command


async def _recorded(caller: Caller, sandbox: Sandbox, command_id: str) -> wire.Command | None:
    entry = await record.find(caller, sandbox, command_id)
    if entry is None or entry.outcome is None:
        return None
    return wire.Command(
        id=entry.id,
        outcome=entry.outcome,
        exit_code=entry.exit_code,
        stdout=entry.stdout or "",
        stderr=entry.stderr or "",
        truncated=entry.truncated or entry.incomplete,
    )


@get(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/events", opt=USE, media_type=sse.MEDIA_TYPE
)
async def stream_command(
    request: HttpRequest, sandbox: str, command_id: str, last_event_id: LastEventId = None
) -> Response[str]:
    """The events `started`, then `stdout`, `stderr` and `gap`, then `exit`."""
    stdout_offset, stderr_offset = offsets_of(last_event_id)
    attach = calls.AttachCommand(inputs.command_id(command_id), stdout_offset, stderr_offset)
    answers = await sandbox_client.call(caller_of(request), sandbox, attach)
    return sse.respond(events(command_id, answers, stdout_offset, stderr_offset))


@post(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/signal",
    opt=USE,
    operation_class=takes(wire.SignalCommand),
    status_code=204,
)
async def signal_command(
    request: HttpRequest, sandbox: str, command_id: str, idempotency_key: IdempotencyKey = None
) -> None:
    """Signals the command and every process that it started."""
    body = await inputs.read_body(request, wire.SignalCommand)
    signal = calls.SignalCommand(inputs.command_id(command_id), body.signal, idempotency_key)
    await sandbox_client.send(caller_of(request), sandbox, signal)


@post(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/input",
    opt=USE,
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
    caller = caller_of(request)
    async with caller.request.while_connected():
        await sandbox_client.send(caller, sandbox, send)


@post(
    "/sandboxes/{sandbox:str}/commands/{command_id:str}/resize",
    opt=USE,
    operation_class=takes(wire.TerminalSize),
    status_code=204,
)
async def resize_terminal(request: HttpRequest, sandbox: str, command_id: str) -> None:
    size = await inputs.read_body(request, wire.TerminalSize)
    await sandbox_client.send(
        caller_of(request), sandbox, calls.Resize(inputs.command_id(command_id), size)
    )


@get("/sandboxes/{sandbox:str}/commands", opt=USE)
async def list_commands(
    request: HttpRequest,
    sandbox: str,
    source: _Source = None,
    ids: _Ids = None,
    since: _Since = None,
    output: wire.OutputFormat = "text",
    order: Literal["oldest", "newest"] = "oldest",
    cursor: str | None = None,
    limit: _Limit = None,
) -> wire.CommandPage:
    """The sandbox's record, in any state and without waking it.

    For a sandbox without one: the commands that are running, and those that its guest remembers.
    """
    caller = caller_of(request)
    found, region = await caller.sandbox(sandbox), caller.store.region
    query = reading.Query(
        after=cursors.list_place(region, cursor),
        oldest_first=order == "oldest",
        ids=ids,
        since=parse_moment("since", since),
        output=output,
    )
    listed: Sequence[wire.CommandInfo]
    if source == "record" or (source is None and found.spec.record):
        listed = await record.search(caller, found, replace(query, limit=limit or query.limit))
        dropped = await reading.dropped(caller.store, found.id)
    else:
        listed, dropped = await _in_guest(caller, found.id, query), 0
    page = cursors.page(region, listed, limit or len(listed), _place)
    return wire.CommandPage(page.items, page.next_cursor, dropped=dropped)


async def _in_guest(
    caller: Caller, sandbox_id: str, query: reading.Query
) -> list[wire.CommandInfo]:
    if query.since:
        raise inputs.invalid("since", "applies only to a sandbox's record")
    known = await sandbox_client.collect(
        caller, sandbox_id, calls.ListCommands(), calls.CommandStatus
    )
    listed = [_info(each) for each in known if is_id(each.id, Kind.COMMAND)]
    listed = [each for each in listed if query.ids is None or each.id in query.ids]
    if not query.oldest_first:
        listed.reverse()
    if query.after:
        # The guest's own order holds, also if its clock has been set back.
        places = [_place(each) for each in listed]
        if query.after in places:
            return listed[places.index(query.after) + 1 :]
        # The guest has forgotten that command, and so those before it.
        return listed if query.oldest_first else []
    return listed


def _place(info: wire.CommandInfo) -> tuple[datetime, str]:
    return info.started_at, info.id


def _info(status: calls.CommandStatus) -> wire.CommandInfo:
    return wire.CommandInfo(
        id=status.id,
        pid=status.pid,
        user=status.user,
        argv=status.argv,
        pty=status.pty,
        started_at=datetime.fromtimestamp(status.started_ns / 1e9, UTC),
        outcome=status.end.outcome if status.end else None,
        exit_code=status.end.exit_code if status.end else None,
        line=status.line,
        stdout_bytes=status.stdout_bytes,
        stderr_bytes=status.stderr_bytes,
        service=status.service,
    )


def offsets_of(last_event_id: str | None) -> tuple[int, int]:
    offsets = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", last_event_id or "0-0")
    if offsets is None:
        raise inputs.invalid("Last-Event-ID", "is not one that this stream gave out")
    return int(offsets[1]), int(offsets[2])


async def events(
    command_id: str, answers: sandbox_client.Answers, stdout_offset: int, stderr_offset: int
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
                flags = answer.output_open, answer.truncated
                end = wire.CommandExit(answer.outcome, answer.exit_code, answer.denied, *flags)
                yield sse.Last(sse.frame("exit", end))
                return


async def collect(
    command_id: str, answers: sandbox_client.Answers, wait_s: float | None
) -> wire.Command:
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
                        command.denied, command.output_open = answer.denied, answer.output_open
                        command.truncated |= answer.truncated
                        if answer.outcome == "out_of_memory":
                            command.hint = _MORE_MEMORY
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
