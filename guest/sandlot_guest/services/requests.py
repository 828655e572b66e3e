"""Serves IN_SERVICE, which carries another request into a container."""

from sandlot_guest import protocol
from sandlot_guest.commands.table import Commands
from sandlot_guest.connection import Connection, Exchange
from sandlot_guest.files.handlers import file_handlers
from sandlot_guest.services import directory
from sandlot_guest.services.container import Container


def serve(commands: Commands, connection: Connection, fields: list[bytes]) -> None:
    service, kind, payload = fields
    fields = protocol.unpack_fields(payload)
    if int(kind) == protocol.START:
        commands.start_in_service(connection, service, fields)
        return
    container = directory.find(service)
    try:
        with container:
            file_handlers(connection.loop, container.accounts)[int(kind)](connection, fields)
    finally:
        if connection.exchange:
            connection.exchange = _InContainer(connection.exchange, container)
        else:
            container.close()


class _InContainer(Exchange):
    """Runs each later step of a file call under the container's root."""

    def __init__(self, exchange: Exchange, container: Container) -> None:
        self._exchange, self._container = exchange, container

    def on_frame(self, kind: int, payload: bytes) -> None:
        with self._container:
            self._exchange.on_frame(kind, payload)

    def on_writable(self) -> None:
        with self._container:
            self._exchange.on_writable()

    def release(self) -> None:
        try:
            with self._container:
                self._exchange.release()
        finally:
            self._container.close()
