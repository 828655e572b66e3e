"""A shell in a sandbox that keeps its state between commands."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Self, Unpack

from sandlot._http.call import Call, path_of
from sandlot.aio.commands import AsyncCommand, AsyncOutputStream, OnText
from sandlot.errors import ConflictError, NotFoundError
from sandlot.options import SessionCommandOptions
from sandlot.results import CommandResult
from sandlot_shared.protocol.wire import SessionInfo

if TYPE_CHECKING:
    from sandlot.aio.sandbox import AsyncSandbox


class AsyncSession:
    """Its commands run one at a time, in order. Leaving its `async with` block closes it.

    Once its shell has gone, a command raises `ConflictError` with the code `session_ended`.
    """

    def __init__(self, sandbox: "AsyncSandbox", session_id: str) -> None:
        self.id = session_id
        self._sandbox = sandbox
        self._path = path_of(f"{sandbox._path}/sessions", session_id)

    async def run(
        self,
        command: str | Sequence[str],
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        check: bool = False,
        **options: Unpack[SessionCommandOptions],
    ) -> CommandResult:
        """As `AsyncSandbox.run`. A timeout or a cancellation ends the command, not the session."""
        return await self._sandbox.run(
            command,
            on_stdout=on_stdout,
            on_stderr=on_stderr,
            check=check,
            session=self.id,
            **options,
        )

    def stream(
        self, command: str | Sequence[str], **options: Unpack[SessionCommandOptions]
    ) -> AsyncOutputStream:
        return self._sandbox.stream(command, session=self.id, **options)

    async def start(
        self, command: str | Sequence[str], **options: Unpack[SessionCommandOptions]
    ) -> AsyncCommand:
        """Returns at once. Later commands wait until this one has ended."""
        return await self._sandbox.start(command, session=self.id, **options)

    async def info(self) -> SessionInfo:
        call = Call("GET", self._path, may_wake=True)
        return await self._sandbox._session.fetch(call, SessionInfo)

    async def close(self) -> None:
        """Kills the shell and the command that it runs. Earlier commands' jobs live on."""
        await self._sandbox._session.send(Call("DELETE", self._path, may_wake=True))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # The session may have gone with its sandbox's memory.
        with suppress(ConflictError, NotFoundError):
            await self._sandbox._session.transport.shield(self.close())

    def __repr__(self) -> str:
        return f"<AsyncSession {self.id}>"
