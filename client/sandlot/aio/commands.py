"""Commands in a sandbox, and their output."""

import codecs
import inspect
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from signal import SIGTERM
from typing import Any, Self

from sandlot._http.call import Call, check_options, path_of, post
from sandlot._http.event_stream import EventStream
from sandlot._http.session import Session, decode
from sandlot.errors import (
    ApiError,
    CommandFailedError,
    ConnectionFailedError,
    ProtocolError,
    SandlotError,
    invalid_request,
)
from sandlot.options import CommandOptions
from sandlot.results import CommandResult, Output, StreamName
from sandlot_shared.protocol import wire

OnText = Callable[[str], object]

_STREAMS: tuple[StreamName, ...] = ("stdout", "stderr")
_SIGKILL = 9
_INPUT_BYTES = 512 * 1024
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def start_call(
    sandbox_path: str, command: str | Sequence[str] | None, options: CommandOptions
) -> Call:
    check_options(options, CommandOptions.__optional_keys__)
    fields: dict[str, Any] = dict(options)
    if isinstance(command, str):
        fields["shell"] = command
    elif command is not None:
        fields["argv"] = list(command)
    if isinstance(stdin := options.get("stdin"), bytes):
        try:
            fields["stdin"] = stdin.decode()
        except UnicodeDecodeError:
            raise invalid_request("stdin must be UTF-8; copy binary data in as a file") from None
    return replace(post(f"{sandbox_path}/commands", fields), may_wake=True)


class AsyncCommand:
    """A command that has started. It runs whether or not anyone reads its output."""

    def __init__(self, session: Session, sandbox_path: str, command_id: str) -> None:
        self.id = command_id
        self._session = session
        self._sandbox_path = sandbox_path
        self._path = path_of(f"{sandbox_path}/commands", command_id)

    def stream(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> "AsyncOutputStream":
        """The output from these offsets, in bytes. Each reader has its own position."""
        call = self._events_call()
        if stdout_offset or stderr_offset:
            call = replace(call, headers={"Last-Event-ID": f"{stdout_offset}-{stderr_offset}"})
        return AsyncOutputStream(self._session, self._sandbox_path, call, self)

    async def write(self, data: str | bytes) -> None:
        """Writes to a command that has `stdin=True` or a terminal. Waits while it does not read."""
        raw = data.encode() if isinstance(data, str) else data
        for start in range(0, len(raw), _INPUT_BYTES):
            await self._send_input(raw[start : start + _INPUT_BYTES], {})

    async def close_input(self) -> None:
        """On a terminal, this types Ctrl-D."""
        await self._send_input(b"", {"close": "true"})

    async def resize(self, size: wire.TerminalSize) -> None:
        call = post(f"{self._path}/resize", {"columns": size.columns, "rows": size.rows})
        await self._session.send(replace(call, may_wake=True))

    async def wait(
        self,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
    ) -> CommandResult:
        return await self.stream().result(on_stdout=on_stdout, on_stderr=on_stderr, check=check)

    async def info(self) -> wire.Command:
        """Does not wait: `outcome` is None while the command runs."""
        return await self._session.fetch(Call("GET", self._path, may_wake=True), wire.Command)

    async def signal(self, number: int = SIGTERM) -> None:
        """Signals the whole process tree. The number is Linux's."""
        await self._session.send(self._signal_call(number))

    async def kill(self) -> None:
        await self.signal(_SIGKILL)

    async def _send_input(self, data: bytes, query: dict[str, str]) -> None:
        call = replace(post(f"{self._path}/input"), query=query, body=data, may_wake=True)
        await self._session.send(call)

    def _events_call(self) -> Call:
        return Call("GET", f"{self._path}/events", may_wake=True)

    def _signal_call(self, number: int) -> Call:
        return replace(post(f"{self._path}/signal", {"signal": int(number)}), may_wake=True)

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id}>"


class AsyncOutputStream:
    """Iterate over it once. After the last piece, `outcome` and `exit_code` are set.

    The request goes out on `async with` or the first iteration. Leaving early closes the
    connection and lets the command run on.
    """

    def __init__(
        self, session: Session, sandbox_path: str, call: Call, command: AsyncCommand | None = None
    ) -> None:
        self.outcome: str | None = None
        self.exit_code: int | None = None
        self.truncated = False
        self.output_open = False
        self.denied: list[wire.Denial] = []
        self._session = session
        self._sandbox_path = sandbox_path
        self._command = command
        self._may_have_started = False
        self._events = EventStream(session, call)
        self._decoders = {name: _Utf8Decoder(errors="replace") for name in _STREAMS}

    @property
    def command(self) -> AsyncCommand:
        if self._command is None:
            raise RuntimeError("the command starts when its stream is entered or iterated")
        return self._command

    async def result(
        self,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
    ) -> CommandResult:
        """Collects what is still unread. A callback may be a coroutine function."""
        callbacks = {"stdout": on_stdout, "stderr": on_stderr}
        kept: dict[StreamName, list[bytes]] = {name: [] for name in _STREAMS}
        async with aclosing(aiter(self)) as pieces:
            async for piece in pieces:
                kept[piece.stream].append(piece.data)
                callback = callbacks[piece.stream]
                if callback and piece.text and inspect.isawaitable(pending := callback(piece.text)):
                    await pending
        assert self.outcome is not None
        result = self._new_result(
            id=self.command.id,
            outcome=self.outcome,
            exit_code=self.exit_code,
            stdout_bytes=b"".join(kept["stdout"]),
            stderr_bytes=b"".join(kept["stderr"]),
            truncated=self.truncated,
            denied=self.denied,
            output_open=self.output_open,
        )
        if check and not result.ok:
            raise CommandFailedError(result)
        return result

    async def _run(
        self, on_stdout: OnText | None, on_stderr: OnText | None, check: bool
    ) -> CommandResult:
        """As `result`, but if the wait is canceled or a callback raises, the command is killed."""
        try:
            return await self.result(on_stdout=on_stdout, on_stderr=on_stderr, check=check)
        except BaseException as error:
            if not isinstance(error, ConnectionFailedError | GeneratorExit):
                await self.abandon()
            raise

    def _new_result(self, **fields: Any) -> CommandResult:
        return CommandResult(**fields)

    async def abandon(self) -> None:
        """Closes the stream and kills the command if it may be running.

        Raises no `SandlotError`.
        """
        await self.close()
        if self.outcome is None and (self._command or self._may_have_started):
            await self._session.transport.shield(self._kill_briefly())

    async def close(self) -> None:
        await self._events.close()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def __aiter__(self) -> AsyncGenerator[Output, None]:
        try:
            await self._start()
            while self.outcome is None:
                event = await self._events.next()
                for piece in self._read(event.event, event.data):
                    yield piece
            await self._events.finish()
        finally:
            await self.close()

    async def _start(self) -> None:
        if self._command:
            return
        self._may_have_started = True
        try:
            event = await self._events.next()
        except ApiError:
            self._may_have_started = False
            raise
        if event.event != "started":
            raise ProtocolError(f"a command's stream began with {event.event!r}")
        self._adopt(decode(event.data, wire.CommandStarted).id)

    def _adopt(self, command_id: str) -> None:
        self._command = AsyncCommand(self._session, self._sandbox_path, command_id)
        self._events.call = self._command._events_call()

    async def _kill_briefly(self) -> None:
        with suppress(SandlotError):
            if self._command is None:
                # If the answer was lost, repeat the call with its idempotency key to learn the id.
                started = await self._session.fetch(self._events.call, wire.Command, brief=True)
                self._adopt(started.id)
            await self._session.send(self.command._signal_call(_SIGKILL), brief=True)

    def _read(self, kind: str, data: str) -> list[Output]:
        if kind in _STREAMS:
            stream: StreamName = "stdout" if kind == "stdout" else "stderr"
            chunk = decode(data, wire.CommandOutput).data
            return [Output(stream, chunk, self._decoders[stream].decode(chunk))]
        if kind == "gap":
            gap = decode(data, wire.CommandGap)
            self.truncated = True
            return [Output(gap.stream, b"", self._flush(gap.stream), gap.size_bytes)]
        if kind == "exit":
            end = decode(data, wire.CommandExit)
            self.outcome, self.exit_code, self.denied = end.outcome, end.exit_code, end.denied
            self.output_open = end.output_open
            self.truncated |= end.truncated
            return [Output(name, b"", text) for name in _STREAMS if (text := self._flush(name))]
        # `started` opens every reconnection, and a newer server may send more kinds.
        return []

    def _flush(self, stream: StreamName) -> str:
        """Decodes what is left of a character whose remaining bytes will never come."""
        return self._decoders[stream].decode(b"", final=True)
