"""The code interpreter's cells and contexts."""

import builtins
from dataclasses import replace
from signal import SIGINT
from typing import Any

from msgspec.structs import asdict

from sandlot._http.call import Call, path_of, post
from sandlot._http.session import Session, decode
from sandlot.aio.commands import AsyncCommand, AsyncOutputStream
from sandlot.results import CodeResult, Output
from sandlot_shared.protocol import wire


class AsyncCellStream(AsyncOutputStream):
    """A cell's output. After the last piece, `results` and `error` are set too."""

    _ending = wire.CellResults()

    @property
    def results(self) -> builtins.list[wire.CellResult]:
        return self._ending.results

    @property
    def error(self) -> wire.CellError | None:
        return self._ending.error

    def _new_result(self, **fields: Any) -> CodeResult:
        return CodeResult(**fields, **asdict(self._ending))

    def _adopt(self, command_id: str) -> None:
        super()._adopt(command_id)
        path = path_of(f"{self._sandbox_path}/cells", command_id)
        self._events.call = Call("GET", f"{path}/events", may_wake=True)

    def _read(self, kind: str, data: str) -> list[Output]:
        if kind == "results":
            self._ending = decode(data, wire.CellResults)
        return super()._read(kind, data)


class AsyncContexts:
    """Each context is a kernel with variables of its own. It is named by its id or its name."""

    def __init__(self, session: Session, sandbox_path: str) -> None:
        self._session = session
        self._sandbox_path = sandbox_path
        self._path = f"{sandbox_path}/contexts"

    async def create(
        self, name: str | None = None, *, cwd: str | None = None, user: str | None = None
    ) -> wire.SessionInfo:
        call = post(self._path, {"name": name, "cwd": cwd, "user": user})
        return await self._session.fetch(replace(call, may_wake=True), wire.SessionInfo)

    async def list(self) -> builtins.list[wire.SessionInfo]:
        call = Call("GET", self._path, may_wake=True)
        return (await self._session.fetch(call, wire.Page[wire.SessionInfo])).items

    async def interrupt(self, context: str = wire.DEFAULT_CONTEXT) -> None:
        """Raises `KeyboardInterrupt` in the cell that it runs, if there is one."""
        call = Call("GET", path_of(self._path, context), may_wake=True)
        if cell_id := (await self._session.fetch(call, wire.SessionInfo)).command_id:
            await AsyncCommand(self._session, self._sandbox_path, cell_id).signal(SIGINT)

    async def restart(self, context: str = wire.DEFAULT_CONTEXT) -> None:
        """Replaces its kernel, and so forgets its variables."""
        call = post(f"{path_of(self._path, context)}/restart")
        await self._session.send(replace(call, may_wake=True))

    async def delete(self, context: str) -> None:
        await self._session.send(Call("DELETE", path_of(self._path, context), may_wake=True))
