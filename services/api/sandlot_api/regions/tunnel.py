"""Carries one request to another region's api, as ASGI messages over a WebSocket of its own.

Streams go this way, and not over the bus. Each end reads only as fast as it can pass messages on,
so TCP's flow control reaches from the client to the guest, and a hangup reaches the other end.

Each message is encrypted with the peer key, and bound to its place in this connection, which both
ends name with a random number. So none can be read, changed, dropped or replayed on the way, and no
clock is needed.
"""

import asyncio
import itertools
import secrets
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import structlog
from nacl.exceptions import CryptoError
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from sandlot_api.http.caller import PORTS_DOMAIN
from sandlot_api.http.open_requests import open_request_of
from sandlot_api.regions.peers import Peers, Unreachable
from sandlot_api.regions.remote import VIA
from sandlot_shared.runtime.background import abandon

log = structlog.get_logger()

PATH = "/peers/tunnel"

Message = dict[str, Any]

_PIECE_BYTES = 256 * 1024
_OPEN_TIMEOUT_S = 10
_KEEPALIVE_S = 2
_SILENCE_S = 15
_KEEPALIVE, _END = {"type": "keepalive"}, {"type": "end"}
_CARRIED = (
    *("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers"),
    *("subprotocols", VIA, PORTS_DOMAIN),
)
_FAILURES = (OSError, WebSocketException, CryptoError)


class _Channel:
    """Sealed messages of any size, in order."""

    def __init__(
        self,
        peers: Peers,
        name: bytes,
        is_caller: bool,
        write: Callable[[bytes], Awaitable[None]],
        read: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._box, self._write, self._read = peers.tunnel_box, write, read
        self._sent = (b"%b %d %d" % (name, is_caller, each) for each in itertools.count())
        self._received = (b"%b %d %d" % (name, not is_caller, each) for each in itertools.count())
        self._sending = asyncio.Lock()

    async def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message)
        async with self._sending:
            for at in range(0, len(data), _PIECE_BYTES):
                has_more = at + _PIECE_BYTES < len(data)
                piece = bytes([has_more]) + data[at : at + _PIECE_BYTES]
                await self._write(self._box.encrypt(piece, next(self._sent)))

    async def receive(self) -> Message:
        data, has_more = bytearray(), True
        while has_more:
            piece = self._box.decrypt(await self._read(), next(self._received))
            has_more = bool(piece[0])
            data += memoryview(piece)[1:]
        message: Message = msgspec.msgpack.decode(data)
        if "headers" in message:
            message["headers"] = list(map(tuple, message["headers"]))
        return message


async def relay(peers: Peers, region: str, scope: Any, receive: Any, send: Any) -> None:
    """Has the region serve the request. An error is raised only while no answer has begun."""
    has_begun = is_complete = False

    async def send_and_track(message: Message) -> None:
        nonlocal has_begun, is_complete
        has_begun = True
        is_last_body = message["type"].endswith(".body") and not message.get("more_body")
        is_complete = is_last_body or message["type"] == "websocket.close"
        await send(message)

    try:
        await _exchange(peers, region, scope, receive, send_and_track)
    except _FAILURES as error:
        if not is_complete:
            log.warning("a tunnel failed", url=peers.urls[region], error=repr(error))
    except Exception:
        if not has_begun:
            raise
    if not has_begun:
        raise Unreachable(region)
    if is_complete:
        return
    # The client must not take a part of the answer for the whole.
    if scope["type"] == "http":
        await open_request_of(scope).break_off()
    with suppress(OSError, RuntimeError):
        await send({"type": "websocket.close", "code": 1011})


async def _exchange(peers: Peers, region: str, scope: Any, receive: Any, send: Any) -> None:
    url, ours = peers.urls[region], secrets.token_hex(16)
    socket = await connect(
        f"ws{url.removeprefix('http')}{PATH}?{ours}",
        ssl=_any_certificate() if url.startswith("https:") else None,
        proxy=None,
        compression=None,
        open_timeout=_OPEN_TIMEOUT_S,
        max_queue=2,
        # A pong would be stuck behind data that its reader is not ready for.
        ping_interval=None,
    )

    async def read() -> bytes:
        async with asyncio.timeout(_SILENCE_S):
            return await socket.recv(decode=False)

    async def from_client() -> None:
        # If the other end has gone, what it has sent must still be passed on.
        with suppress(*_FAILURES):
            while (message := await receive())["type"] != "http.disconnect":
                await channel.send(message)
                if message["type"] == "websocket.disconnect":
                    return
            socket.transport.abort()

    try:
        name = b"%b %b %b" % (region.encode(), ours.encode(), await read())
        channel = _Channel(peers, name, True, socket.send, read)
        await channel.send({key: scope[key] for key in _CARRIED if key in scope})
        async with asyncio.TaskGroup() as tasks:
            uploading = tasks.create_task(from_client())
            while (message := await channel.receive()) != _END:
                if message != _KEEPALIVE:
                    await send(message)
            uploading.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        socket.transport.abort()


@cache
def _any_certificate() -> ssl.SSLContext:
    """The peer key proves who is at the other end, so a region's own certificate needs no CA."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def serve(peers: Peers, app: Any, scope: Any, receive: Any, send: Any) -> None:
    """The other end of `relay`: it takes the WebSocket, and has `app` serve what comes in it."""

    async def write(data: bytes) -> None:
        await send({"type": "websocket.send", "bytes": data})

    async def read() -> bytes:
        if (data := (await receive()).get("bytes")) is None:
            raise ConnectionError("the other region has hung up")
        return bytes(data)

    ours = secrets.token_hex(16).encode()
    name = b"%b %b %b" % (peers.region.encode(), scope["query_string"], ours)
    channel = _Channel(peers, name, False, write, read)
    try:
        async with asyncio.timeout(_OPEN_TIMEOUT_S):
            await receive()
            await send({"type": "websocket.accept"})
            await write(ours)
            carried = await channel.receive()
    except CryptoError:
        log.warning("a tunnel is meant for another region, or has another SANDLOT_PEER_KEY_FILE")
    except OSError:
        pass
    else:
        await _run(app, scope | carried | {"state": {}}, channel)


async def _run(app: Any, scope: Any, channel: _Channel) -> None:
    request, inbox = open_request_of(scope), asyncio.Queue[Message](1)

    def hang_up() -> None:
        # A WebSocket's route learns of a hangup from its next message.
        if scope["type"] == "http":
            request.hang_up()

    async def from_caller() -> None:
        with suppress(*_FAILURES):
            while True:
                message = await channel.receive()
                if not serving.done():
                    await inbox.put(message)
        has_gone.set()
        hang_up()
        while True:
            await inbox.put({"type": f"{scope['type']}.disconnect", "code": 1006})

    async def keep_alive() -> None:
        """It also finds a hangup that is hidden behind an upload which the route does not read."""
        with suppress(OSError):
            while True:
                await asyncio.sleep(_KEEPALIVE_S)
                await channel.send(_KEEPALIVE)
        hang_up()

    async def to_caller(message: Message) -> None:
        try:
            # Shielded, because the rest of a message that is cut short would be the next one.
            await asyncio.shield(sending := asyncio.ensure_future(channel.send(message)))
        except OSError:
            if scope["type"] != "http":
                raise
            hang_up()
        except asyncio.CancelledError:
            sending.add_done_callback(abandon)
            raise

    has_gone, request.reset_connection = asyncio.Event(), request.hang_up
    serving = asyncio.create_task(app(scope, inbox.get, to_caller))
    helpers = [asyncio.create_task(from_caller()), asyncio.create_task(keep_alive())]
    try:
        await asyncio.wait([serving])
        while not inbox.empty():
            inbox.get_nowait()
        with suppress(OSError):
            await channel.send(_END)
            # The caller closes first. Closing with unread input could cut the answer short.
            await has_gone.wait()
        await serving
    finally:
        for each in (serving, *helpers):
            abandon(each)
