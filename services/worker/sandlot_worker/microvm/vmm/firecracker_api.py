"""A client of Firecracker's API: HTTP on a Unix socket in its jail."""

import asyncio
import os
import socket

import h11
import msgspec

from sandlot_worker.microvm.vmm.firecracker_requests import Request
from sandlot_worker.microvm.vmm.interface import VmmError

SOCKET_IN_JAIL = "/api.sock"

# Answers are limited in size, because a guest may have compromised its VMM.
_MAX_ANSWER_BYTES = 64 * 1024


class NotListening(VmmError):
    pass


class Answer(msgspec.Struct):
    state: str = ""
    fault_message: str = ""


async def send(pid: int, request: Request) -> Answer:
    """Uses a new connection for each request, so a canceled one leaves no half-read answer."""
    body = msgspec.json.encode(request.body) if request.body else b""
    headers = [("Host", "firecracker"), ("Content-Length", str(len(body)))]
    http = h11.Connection(h11.CLIENT)
    head = http.send(h11.Request(method=request.method, target=request.path, headers=headers))
    loop = asyncio.get_running_loop()
    with _connect(pid) as connection:
        try:
            await loop.sock_sendall(connection, head + body)
            status, text = await _read_answer(connection, http)
            answer = msgspec.json.decode(text or b"{}", type=Answer)
        except (OSError, h11.ProtocolError, msgspec.DecodeError) as error:
            raise VmmError(f"Firecracker did not answer {request.path}: {error}") from error
    if status >= 300:
        raise VmmError(f"Firecracker refused {request.path}: {answer.fault_message[:500]}")
    return answer


def _connect(pid: int) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        # Do not follow links. The VMM can write to its jail, and a link there could lead to one of
        # the host's sockets.
        entry = os.open(f"/proc/{pid}/root{SOCKET_IN_JAIL}", os.O_PATH | os.O_NOFOLLOW)
        try:
            connection.connect(f"/proc/self/fd/{entry}")
        finally:
            os.close(entry)
    except OSError as error:
        connection.close()
        raise NotListening(f"Firecracker does not take connections: {error.strerror}") from error
    return connection


async def _read_answer(connection: socket.socket, http: h11.Connection) -> tuple[int, bytes]:
    status, body, received = 0, b"", 0
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            data = await asyncio.get_running_loop().sock_recv(connection, _MAX_ANSWER_BYTES)
            if (received := received + len(data)) > _MAX_ANSWER_BYTES:
                raise VmmError("Firecracker's answer is too long")
            http.receive_data(data)
        elif isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.Data):
            body += event.data
    return status, body
