"""Commands in a sandbox, and their output."""

from collections.abc import Generator
from signal import SIGTERM
from typing import Self

from sandlot.aio.commands import AsyncCommand, AsyncOutputStream, OnText
from sandlot.results import CommandResult, Output
from sandlot.sync.run_sync import iterate_sync, run_sync
from sandlot_shared.protocol import wire


class Command:
    """A command that has started. It runs whether or not anyone reads its output."""

    def __init__(self, aio: AsyncCommand) -> None:
        self.id = aio.id
        self._aio = aio

    def stream(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> "OutputStream":
        """The output from these offsets, in bytes. Each reader has its own position."""
        return OutputStream(
            self._aio.stream(stdout_offset=stdout_offset, stderr_offset=stderr_offset)
        )

    def write(self, data: str | bytes) -> None:
        """Writes to a command that has `stdin=True` or a terminal. Waits while it does not read."""
        run_sync(self._aio.write(data))

    def close_input(self) -> None:
        """On a terminal, this types Ctrl-D."""
        run_sync(self._aio.close_input())

    def resize(self, size: wire.TerminalSize) -> None:
        run_sync(self._aio.resize(size))

    def wait(
        self,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
    ) -> CommandResult:
        return run_sync(self._aio.wait(on_stdout=on_stdout, on_stderr=on_stderr, check=check))

    def info(self) -> wire.Command:
        """Does not wait: `outcome` is None while the command runs."""
        return run_sync(self._aio.info())

    def signal(self, number: int = SIGTERM) -> None:
        """Signals the whole process tree. The number is Linux's."""
        run_sync(self._aio.signal(number))

    def kill(self) -> None:
        run_sync(self._aio.kill())

    def __repr__(self) -> str:
        return f"<Command {self.id}>"


class OutputStream:
    """Iterate over it once. After the last piece, `outcome` and `exit_code` are set.

    The request goes out on `with` or the first iteration. Leaving early closes the connection
    and lets the command run on.
    """

    def __init__(self, aio: AsyncOutputStream) -> None:
        self._aio = aio

    @property
    def command(self) -> Command:
        return Command(self._aio.command)

    @property
    def outcome(self) -> str | None:
        return self._aio.outcome

    @property
    def exit_code(self) -> int | None:
        return self._aio.exit_code

    @property
    def truncated(self) -> bool:
        return self._aio.truncated

    @property
    def output_open(self) -> bool:
        return self._aio.output_open

    @property
    def denied(self) -> list[wire.Denial]:
        return self._aio.denied

    def result(
        self,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
    ) -> CommandResult:
        """Collects what is still unread."""
        return run_sync(self._aio.result(on_stdout=on_stdout, on_stderr=on_stderr, check=check))

    def abandon(self) -> None:
        """Closes the stream and kills the command if it may be running.

        Raises no `SandlotError`.
        """
        run_sync(self._aio.abandon())

    def close(self) -> None:
        run_sync(self._aio.close())

    def __enter__(self) -> Self:
        run_sync(self._aio.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[Output, None, None]:
        return iterate_sync(aiter(self._aio))
