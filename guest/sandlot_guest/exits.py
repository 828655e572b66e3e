"""Tells the host of exits that no reader has seen, so that they reach the history."""

from collections import deque

from sandlot_guest.connection import DONE_FRAME, Connection, Exchange

_REMEMBERED = 1024


class Exits(Exchange):
    def __init__(self) -> None:
        self._untold: deque[bytes] = deque(maxlen=_REMEMBERED)
        self._connection: Connection | None = None

    def watch(self, connection: Connection, _fields: list[bytes]) -> None:
        if self._connection:
            self._connection.close()
        self._connection, connection.exchange = connection, self
        connection.send(DONE_FRAME)
        self.on_writable()

    def tell(self, command_frame: bytes) -> None:
        self._untold.append(command_frame)
        self.on_writable()

    def on_writable(self) -> None:
        while self._connection and self._untold and not self._connection.blocked:
            self._connection.send(self._untold.popleft())

    def release(self) -> None:
        self._connection = None
