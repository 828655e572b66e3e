"""Serves IN_SERVICE, which carries another request into a container."""

from sandlot_guest import protocol
from sandlot_guest.commands.table import Commands
from sandlot_guest.connection import Connection
from sandlot_guest.files.chroot import serve_under
from sandlot_guest.services import directory


def serve(commands: Commands, connection: Connection, fields: list[bytes]) -> None:
    service, kind, payload = fields
    fields = protocol.unpack_fields(payload)
    if int(kind) == protocol.START:
        commands.start_in_service(connection, service, fields)
        return
    container = directory.find(service)
    serve_under(container, container.accounts, connection, int(kind), fields)
