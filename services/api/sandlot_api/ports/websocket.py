"""Proxies a client's WebSocket to a sandbox's server."""

import asyncio
from typing import Any

from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.uri import WebSocketURI

from sandlot_api.http.asgi import target_of
from sandlot_api.ports.headers import HeaderRewriter
from sandlot_api.ports.http import ClientGone
from sandlot_api.ports.tunnel import Tunnel
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire

# Yield to the event loop this often, because one chunk from a hostile server can hold tens of
# thousands of frames.
_BYTES_PER_TURN = 4096


async def relay(
    scope: Any, receive: Any, send: Any, tunnel: Tunnel, rewriter: HeaderRewriter
) -> None:
    server = ClientProtocol(
        WebSocketURI(False, "localhost", 80, "/", ""),
        subprotocols=scope["subprotocols"] or None,
        max_size=wire.MAX_WEBSOCKET_MESSAGE_BYTES,
    )
    request = server.connect()
    request.path = target_of(scope).decode("latin-1")
    del request.headers["Host"]
    for name, value in rewriter.for_server("GET", scope["headers"]):
        if not name.startswith(b"sec-websocket-"):
            request.headers[name.decode()] = value.decode("latin-1")
    server.send_request(request)

    async def flush() -> None:
        await tunnel.send(b"".join(server.data_to_send()))

    async def from_client() -> None:
        while (message := await receive())["type"] != "websocket.disconnect":
            if (data := message.get("bytes")) is not None:
                server.send_binary(data)
            elif (text := message.get("text")) is not None:
                server.send_text(text.encode())
            await flush()
        server.fail(_sendable(message.get("code")), message.get("reason") or "")
        await flush()
        # The tunnel's queue holds one item, so after two more sends the close frame has been passed
        # on.
        await tunnel.send(b"")
        await tunnel.send(b"")
        raise ClientGone

    async def from_server(tasks: asyncio.TaskGroup) -> None:
        body, is_text, unread = bytearray(), False, b""
        while server.close_rcvd is None and not server.parser_exc:
            if not (unread := unread or await tunnel.receive()):
                break
            server.receive_data(unread[:_BYTES_PER_TURN])
            unread = unread[_BYTES_PER_TURN:]
            for event in server.events_received():
                if isinstance(event, Response):
                    if server.handshake_exc:
                        raise _declined(f"with {event.status_code}")
                    await send({"type": "websocket.accept", "subprotocol": server.subprotocol})
                    readers.append(tasks.create_task(from_client()))
                elif isinstance(event, Frame) and event.opcode <= Opcode.BINARY:
                    if event.opcode is not Opcode.CONT:
                        is_text = event.opcode is Opcode.TEXT
                    body += event.data
                    if event.fin:
                        await send(_message(bytes(body), is_text))
                        body.clear()
            await flush()
            await asyncio.sleep(0)
            if server.handshake_exc:
                break

    readers: list[asyncio.Task[None]] = []
    await flush()
    try:
        async with asyncio.TaskGroup() as tasks:
            await from_server(tasks)
            if not readers:
                raise _declined("by hanging up")
            readers[0].cancel()
        close = server.close_rcvd
        code = _sendable(close.code) if close else CloseCode.INTERNAL_ERROR
        await send(
            {"type": "websocket.close", "code": code, "reason": close.reason if close else ""}
        )
    except* (ClientGone, OSError):
        pass


def _message(data: bytes, is_text: bool) -> dict[str, object]:
    if is_text:
        return {"type": "websocket.send", "text": data.decode(errors="replace")}
    return {"type": "websocket.send", "bytes": data}


def _sendable(code: int | None) -> int:
    unsendable = (None, CloseCode.NO_STATUS_RCVD, CloseCode.ABNORMAL_CLOSURE)
    return CloseCode.GOING_AWAY if code is None or code in unsendable else code


def _declined(how: str) -> RequestError:
    return RequestError(Code.PORT_UNREACHABLE, f"the server declined the WebSocket {how}")
