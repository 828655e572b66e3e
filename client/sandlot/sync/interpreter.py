"""The code interpreter's cells and contexts."""

import builtins

from sandlot.aio.interpreter import AsyncCellStream, AsyncContexts
from sandlot.sync.commands import OutputStream
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import DEFAULT_CONTEXT, CellError, CellResult, SessionInfo


class CellStream(OutputStream):
    """A cell's output. After the last piece, `results` and `error` are set too."""

    _aio: AsyncCellStream

    @property
    def results(self) -> builtins.list[CellResult]:
        return self._aio.results

    @property
    def error(self) -> CellError | None:
        return self._aio.error


class Contexts:
    """Each context is a kernel with variables of its own. It is named by its id or its name."""

    def __init__(self, aio: AsyncContexts) -> None:
        self._aio = aio

    def create(
        self, name: str | None = None, *, cwd: str | None = None, user: str | None = None
    ) -> SessionInfo:
        return run_sync(self._aio.create(name, cwd=cwd, user=user))

    def list(self) -> builtins.list[SessionInfo]:
        return run_sync(self._aio.list())

    def interrupt(self, context: str = DEFAULT_CONTEXT) -> None:
        """Raises `KeyboardInterrupt` in the cell that it runs, if there is one."""
        run_sync(self._aio.interrupt(context))

    def restart(self, context: str = DEFAULT_CONTEXT) -> None:
        """Replaces its kernel, and so forgets its variables."""
        run_sync(self._aio.restart(context))

    def delete(self, context: str) -> None:
        run_sync(self._aio.delete(context))
