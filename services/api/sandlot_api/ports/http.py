"""Proxies one HTTP request to a sandbox's server, and streams both bodies."""

import asyncio
from typing import Any

import h11

from sandlot_api.http.asgi import target_of
from sandlot_api.ports.headers import HeaderRewriter
from sandlot_api.ports.tunnel import Tunnel
from sandlot_shared.domain.errors import Code, RequestError

_MAX_HEAD_BYTES = 128 * 1024
_EVENTS_PER_TURN = 32


class ClientGone(Exception):
    pass


async def relay(
    scope: Any, receive: Any, send: Any, tunnel: Tunnel, rewriter: HeaderRewriter
) -> None:
    http = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)

    async def upload() -> None:
        # The loop goes on after the body has ended, to notice if the client hangs up.
        while (message := await receive())["type"] == "http.request":
            if body := message.get("body"):
                await tunnel.send(http.send(h11.Data(body)))
            if not message.get("more_body"):
                await tunnel.send(http.send(h11.EndOfMessage()))
        raise ClientGone

    async def download() -> None:
        events = 0
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await tunnel.receive())
            elif isinstance(event, h11.Response):
                headers = rewriter.for_client(event.headers)
                await send(
                    {"type": "http.response.start", "status": event.status_code, "headers": headers}
                )
            elif isinstance(event, h11.Data):
                await send({"type": "http.response.body", "body": event.data, "more_body": True})
            # Yield to the event loop, because one chunk from a hostile server can hold thousands of
            # events.
            if (events := events + 1) % _EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)

    try:
        headers = rewriter.for_server(scope["method"], scope["headers"])
        headers.append((b"connection", b"close"))
        head = h11.Request(method=scope["method"], target=target_of(scope), headers=headers)
        await tunnel.send(http.send(head))
        async with asyncio.TaskGroup() as tasks:
            uploading = tasks.create_task(upload())
            await download()
            uploading.cancel()
        await send({"type": "http.response.body"})
    except* ClientGone:
        pass
    except* h11.LocalProtocolError:
        raise RequestError(Code.INVALID_REQUEST, "this is not a valid HTTP request") from None
    except* h11.RemoteProtocolError:
        raise RequestError(Code.PORT_UNREACHABLE, "the server hung up, or speaks no HTTP") from None
