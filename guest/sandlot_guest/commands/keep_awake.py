"""The commands that keep the sandbox awake, and the host's wait for their end."""

from sandlot_guest.connection import DONE_FRAME, Connection, Exchange


class KeepAwake:
    def __init__(self) -> None:
        self._commands: set[object] = set()
        self._waiting: list[Connection] = []

    def hold(self, command: object) -> None:
        self._commands.add(command)

    def release(self, command: object) -> None:
        self._commands.discard(command)
        self._answer_if_idle()

    def await_idle(self, connection: Connection, _fields: list[bytes]) -> None:
        connection.exchange = _Wait(connection, self._waiting)
        connection.send(DONE_FRAME)
        self._answer_if_idle()

    def _answer_if_idle(self) -> None:
        if not self._commands:
            for connection in self._waiting[:]:
                connection.finish(DONE_FRAME)


class _Wait(Exchange):
    def __init__(self, connection: Connection, waiting: list[Connection]) -> None:
        self._connection = connection
        self._waiting = waiting
        waiting.append(connection)

    def release(self) -> None:
        self._waiting.remove(self._connection)
