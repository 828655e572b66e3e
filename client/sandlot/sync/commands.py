"""Commands in a sandbox, and their output."""

from collections.abc import Generator
from signal import SIGTERM
from typing import Self

from sandlot.aio.commands import AsyncCommand, AsyncOutputStream, OnText
from sandlot.results import CommandResult, Output
from sandlot.sync.driving import drive, drive_each
from sandlot_shared import wire


class Command:
    """A command that has started. It runs whether or not anyone reads its output."""

    def __init__(self, twin: AsyncCommand) -> None:
        self.id = twin.id
        self._twin = twin

    def stream(self, *, stdout_offset: int = 0, stderr_offset: int = 0) -> "OutputStream":
        """The output from these offsets, in bytes. Each reader has its own position."""
        return OutputStream(
            self._twin.stream(stdout_offset=stdout_offset, stderr_offset=stderr_offset)
        )

    def write(self, data: str | bytes) -> None:
        """To a command with `stdin=True` or a terminal. Waits while it does not read."""
        drive(self._twin.write(data))

    def close_input(self) -> None:
        """On a terminal, this types Ctrl-D."""
        drive(self._twin.close_input())

    def resize(self, size: wire.TerminalSize) -> None:
        drive(self._twin.resize(size))

    def wait(
        self,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
    ) -> CommandResult:
        return drive(self._twin.wait(on_stdout=on_stdout, on_stderr=on_stderr, check=check))

    def info(self) -> wire.Command:
        """Does not wait: `outcome` is None while the command runs."""
        return drive(self._twin.info())

    def signal(self, number: int = SIGTERM) -> None:
        """Signals the whole process tree. The number is Linux's."""
        drive(self._twin.signal(number))

    def kill(self) -> None:
        drive(self._twin.kill())

    def __repr__(self) -> str:
        return f"<Command {self.id}>"


class OutputStream:
    """Iterate over it once. After the last piece, `outcome` and `exit_code` are set.

    The request goes out on `with` or the first iteration. Leaving early closes the connection
    and lets the command run on.
    """

    def __init__(self, twin: AsyncOutputStream) -> None:
        self._twin = twin

    @property
    def command(self) -> Command:
        return Command(self._twin.command)

    @property
    def outcome(self) -> str | None:
        return self._twin.outcome

    @property
    def exit_code(self) -> int | None:
        return self._twin.exit_code

    @property
    def truncated(self) -> bool:
        return self._twin.truncated

    @property
    def denied(self) -> list[wire.Denial]:
        return self._twin.denied

    def result(
        self,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
    ) -> CommandResult:
        """Collects what is still unread."""
        return drive(self._twin.result(on_stdout=on_stdout, on_stderr=on_stderr, check=check))

    def abandon(self) -> None:
        """Closes the stream and kills the command if it may be running. Raises nothing of ours."""
        drive(self._twin.abandon())

    def close(self) -> None:
        drive(self._twin.close())

    def __enter__(self) -> Self:
        drive(self._twin.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[Output, None, None]:
        return drive_each(aiter(self._twin))
