"""E2B's process service, implemented with our commands."""

import codecs
import secrets
import signal
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal

import msgspec
from litestar import Response, post
from msgspec import Meta
from msgspec.structs import replace

from sandlot_api import sandbox_client
from sandlot_api.e2b import rpc, views
from sandlot_api.e2b.bodies import Body, Json
from sandlot_api.e2b.errors import E2bError
from sandlot_api.e2b.rpc import Call, Messages, Method
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.scopes import USE
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime.ids import Kind, new_id

_SIGNALS = {"SIGNAL_SIGKILL": signal.SIGKILL, "SIGNAL_SIGTERM": signal.SIGTERM}
_KEEP_ALIVE: Json = {"event": {"keepalive": {}}}


class Config(Body):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Size(Body):
    cols: int = 80
    rows: int = 24


class Pty(Body):
    size: Size = msgspec.field(default_factory=Size)

    @property
    def terminal(self) -> wire.TerminalSize:
        return inputs.validated(wire.TerminalSize, columns=self.size.cols, rows=self.size.rows)


class Start(Body):
    process: Config
    pty: Pty | None = None
    tag: Annotated[str, Meta(max_length=255)] | None = None
    stdin: bool = True


class Selector(Body):
    pid: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    tag: str | None = None


class Selected(Body):
    process: Selector


class Input(Body):
    stdin: bytes = b""
    pty: bytes = b""


class SendInput(Selected, kw_only=True):
    input: Input


class SendSignal(Selected, kw_only=True):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class Update(Selected, kw_only=True):
    pty: Pty


class InputData(Body):
    input: Input


class StreamedInput(Body):
    start: Selected | None = None
    data: InputData | None = None
    keepalive: Body | None = None


class Note(msgspec.Struct, omit_defaults=True):
    """What E2B's process list shows but the guest does not track.

    It travels as the command's `note`.
    """

    tag: str | None = None
    cwd: str | None = None
    envs: dict[str, str] = {}


async def _start(call: Call, message: Start) -> Messages:
    config, command_id = message.process, new_id(Kind.COMMAND, call.caller.store.region)
    argv = [config.cmd, *config.args]
    if len(msgspec.json.encode(config)) > wire.MAX_BODY_BYTES:
        raise E2bError(413, f"a command takes at most {wire.MAX_BODY_BYTES} bytes, as JSON")
    native = inputs.validated(wire.RunCommand, argv=argv, cwd=config.cwd, user=call.user)
    inputs.check_command(replace(native, env=config.envs))
    for kept in ((config.cwd, config.envs), (config.cwd,), ()):
        if len(note := msgspec.json.encode(Note(message.tag, *kept))) <= calls.MAX_NOTE_BYTES:
            break
    start = calls.StartCommand(
        id=command_id,
        fingerprint="",
        argv=argv,
        cwd=config.cwd,
        from_home=True,
        user=call.user,
        env=views.variables(call.sandbox) | config.envs,
        timeout_s=call.timeout_s,
        open_input=message.stdin,
        terminal=message.pty.terminal if message.pty else None,
        until_output_ends=True,
        note=note.decode(),
        attach=True,
    )
    answers = await sandbox_client.call(call.caller, call.sandbox.id, start)
    async with aclosing(answers):
        if not (found := await _list(call, command_id)):
            # The VM that accepted the command has been replaced.
            raise sandbox_client.VmStopped
        process = found[0]
        if not process.pid:
            why = await anext(answers)
            raise E2bError(400, getattr(why, "data", b"").decode(errors="replace").strip())
        async for event in _events(process, answers):
            yield event


async def _connect(call: Call, message: Selected) -> Messages:
    """Attaches to a process. Earlier output is not sent again."""
    process = await _find(call, message.process, even_if_ended=True)
    attach = calls.AttachCommand(process.id, process.stdout_bytes, process.stderr_bytes)
    async with aclosing(await sandbox_client.call(call.caller, call.sandbox.id, attach)) as answers:
        async for event in _events(process, answers):
            yield event


async def _list_processes(call: Call, _: Body) -> Json:
    processes = []
    for process in await _list(call):
        if not process.end:
            note, (cmd, *args) = _note(process), process.argv or [""]
            config = {"cmd": cmd, "args": args, "envs": note.envs, "cwd": note.cwd}
            processes.append({"pid": process.pid, "tag": note.tag, "config": config})
    return {"processes": processes}


async def _send_input(call: Call, message: SendInput) -> Json:
    await _write(call, await _find(call, message.process), message.input)
    return {}


async def _stream_input(call: Call, messages: AsyncIterator[StreamedInput]) -> Json:
    process = None
    async for message in messages:
        if message.start:
            process = await _find(call, message.start.process)
        elif message.data:
            if process is None:
                raise inputs.invalid("a message", "has data before start")
            await _write(call, process, message.data.input)
    return {}


async def _close_stdin(call: Call, message: Selected) -> Json:
    if (process := await _find(call, message.process)).pty:
        raise E2bError(400, "a terminal's input cannot be closed; send it byte 4")
    close = calls.SendInput(process.id, secrets.token_hex(8), b"", is_last=True)
    await sandbox_client.send(call.caller, call.sandbox.id, close)
    return {}


async def _send_signal(call: Call, message: SendSignal) -> Json:
    process = await _find(call, message.process)
    send = calls.SignalCommand(process.id, int(_SIGNALS[message.signal]))
    await sandbox_client.send(call.caller, call.sandbox.id, send)
    return {}


async def _update(call: Call, message: Update) -> Json:
    resize = calls.Resize((await _find(call, message.process)).id, message.pty.terminal)
    await sandbox_client.send(call.caller, call.sandbox.id, resize)
    return {}


async def _write(call: Call, process: calls.CommandStatus, given: Input) -> None:
    if given.stdin if process.pty else given.pty:
        raise E2bError(400, f"this process takes its input as {'pty' if process.pty else 'stdin'}")
    data = given.stdin or given.pty
    for at in range(0, len(data), wire.MAX_BODY_BYTES):
        send = calls.SendInput(
            process.id, secrets.token_hex(8), data[at : at + wire.MAX_BODY_BYTES]
        )
        await sandbox_client.send(call.caller, call.sandbox.id, send)


async def _list(call: Call, only: str | int = "") -> list[calls.CommandStatus]:
    listing = calls.ListCommands(only)
    return await sandbox_client.collect(call.caller, call.sandbox.id, listing, calls.CommandStatus)


async def _find(call: Call, selector: Selector, even_if_ended: bool = False) -> calls.CommandStatus:
    if selector.tag is not None:
        found = [each for each in await _list(call) if _note(each).tag == selector.tag]
    else:
        found = await _list(call, selector.pid) if selector.pid > 0 else []
    if not found or (found[-1].end and not even_if_ended):
        raise E2bError(404, f"there is no process {selector.tag or selector.pid}")
    return found[-1]


def _note(process: calls.CommandStatus) -> Note:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(process.note, type=Note)
    return Note()


async def _events(process: calls.CommandStatus, answers: sandbox_client.Answers) -> Messages:
    """Yields a process's events.

    No message ends inside a UTF-8 character, because one client decodes each message separately.
    """

    def data(stream: str, content: bytes) -> Json:
        return {"event": {"data": {"pty" if process.pty else stream: content}}}

    yield {"event": {"start": {"pid": process.pid}}}
    held = {"stdout": b"", "stderr": b""}
    while not isinstance(answer := await anext(answers), calls.Exit):
        if isinstance(answer, calls.Output):
            whole, held[answer.stream] = _split(held[answer.stream] + answer.data)
            if whole:
                yield data(answer.stream, whole)
        elif isinstance(answer, calls.Gap):
            lost = f"{answer.size_bytes} bytes of {answer.stream} were not read in time"
            yield data("stderr", f"\n[sandlot: {lost}]\n".encode())
    if answer.truncated:
        yield data("stderr", b"\n[sandlot: the sandbox no longer has this output]\n")
    for stream, rest in held.items():
        if rest:
            yield data(stream, rest)
    yield {"event": {"end": _end(answer)}}


def _split(data: bytes) -> tuple[bytes, bytes]:
    """Splits off an incomplete UTF-8 character at the end of the data."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(data[-3:])
    at = len(data) - len(decoder.getstate()[0])
    return data[:at], data[at:]


def _end(end: calls.Exit) -> Json:
    if end.outcome == "timed_out":
        raise rpc.deadline_exceeded()
    if end.exit_code is None:
        raise sandbox_client.VmStopped
    exited = end.outcome == "exited"
    status = f"exit status {end.exit_code}"
    if not exited:
        number = end.exit_code - 128
        name = signal.strsignal(number) if 0 < number < signal.NSIG else None
        status = f"signal: {(name or str(number)).lower()}"
    described = {"exitCode": end.exit_code if exited else -1, "exited": exited, "status": status}
    return described | ({"error": status} if end.exit_code else {})


_METHODS = {
    "Start": Method(Start, _start, _KEEP_ALIVE),
    "Connect": Method(Selected, _connect, _KEEP_ALIVE),
    "List": Method(Body, _list_processes),
    "SendInput": Method(SendInput, _send_input),
    "StreamInput": Method(StreamedInput, _stream_input, streams_in=True),
    "CloseStdin": Method(Selected, _close_stdin),
    "SendSignal": Method(SendSignal, _send_signal),
    "Update": Method(Update, _update),
}


@post("/process.Process/{method:str}", opt=USE, status_code=200)
async def call_process(request: HttpRequest, method: str) -> Response[Any]:
    return await rpc.serve(request, _METHODS, method)


ROUTES = [call_process]
