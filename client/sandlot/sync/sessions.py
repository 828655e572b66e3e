"""A shell in a sandbox that keeps its state between commands."""

from collections.abc import Sequence
from typing import Self, Unpack

from sandlot.aio.commands import OnText
from sandlot.aio.sessions import AsyncSession
from sandlot.options import SessionCommandOptions
from sandlot.results import CommandResult
from sandlot.sync.commands import Command, OutputStream
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import SessionInfo


class Session:
    """Its commands run one at a time, in order. Leaving its `with` block closes it.

    Once its shell has gone, a command raises `ConflictError` with the code `session_ended`.
    """

    def __init__(self, aio: AsyncSession) -> None:
        self.id = aio.id
        self._aio = aio

    def run(
        self,
        command: str | Sequence[str],
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
        **options: Unpack[SessionCommandOptions],
    ) -> CommandResult:
        """As `Sandbox.run`. A timeout or an interrupt ends the command, not the session."""
        return run_sync(
            self._aio.run(command, on_stdout=on_stdout, on_stderr=on_stderr, check=check, **options)
        )

    def stream(
        self, command: str | Sequence[str], **options: Unpack[SessionCommandOptions]
    ) -> OutputStream:
        return OutputStream(self._aio.stream(command, **options))

    def start(
        self, command: str | Sequence[str], **options: Unpack[SessionCommandOptions]
    ) -> Command:
        """Returns at once. Later commands wait until this one has ended."""
        return Command(run_sync(self._aio.start(command, **options)))

    def info(self) -> SessionInfo:
        return run_sync(self._aio.info())

    def close(self) -> None:
        """Kills the shell and the command that it runs. Earlier commands' jobs live on."""
        run_sync(self._aio.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        run_sync(self._aio.__aexit__())

    def __repr__(self) -> str:
        return f"<Session {self.id}>"
