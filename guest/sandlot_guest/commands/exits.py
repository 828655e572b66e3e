"""Reports the exits that no reader has seen to the host, so that they reach the history."""

from collections import deque

from sandlot_guest.connection import DONE_FRAME, Connection, Exchange

_REMEMBERED = 1024


class ExitReporter(Exchange):
    def __init__(self) -> None:
        self._unreported: deque[bytes] = deque(maxlen=_REMEMBERED)
        self._connection: Connection | None = None

    def watch(self, connection: Connection, _fields: list[bytes]) -> None:
        if self._connection:
            self._connection.close()
        self._connection, connection.exchange = connection, self
        connection.send(DONE_FRAME)
        self.on_writable()

    def report(self, command_frame: bytes) -> None:
        self._unreported.append(command_frame)
        self.on_writable()

    def on_writable(self) -> None:
        while self._connection and self._unreported and not self._connection.blocked:
            self._connection.send(self._unreported.popleft())

    def release(self) -> None:
        self._connection = None
