"""The api's process."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import structlog
import uvicorn

from sandlot_api.app import create_app
from sandlot_api.caller import Backend
from sandlot_api.e2b.edge import Edge
from sandlot_api.fleet import Fleet
from sandlot_api.notices import Notices
from sandlot_api.ports.front import Front
from sandlot_api.regions import copying, remote
from sandlot_api.regions.directory import Directory
from sandlot_api.regions.forwarding import Forwarder
from sandlot_api.regions.peers import Peers
from sandlot_shared import keys, webhooks, wire
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import API
from sandlot_shared.service import listen_on, run_service
from sandlot_shared.settings import ApiSettings
from sandlot_shared.store import open_store

log = structlog.get_logger()

# Longer than clients keep an idle connection, so that the server is never the one to close it.
_KEEP_ALIVE_S = 330
# Streams never end by themselves, and their clients resume.
_SHUTDOWN_S = 1


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`run_service` handles them."""
        yield


async def serve(settings: ApiSettings) -> None:
    key = keys.read_key(settings.encryption_key_file)
    store = await open_store(settings.database_url, settings.region, patience_s=None)
    bus = Bus(settings, API)
    await bus.connect()
    store.after_append.append(bus.announce_append)
    notices = Notices()
    await notices.listen(bus)
    try:
        backend = Backend(
            store,
            bus,
            notices,
            Fleet(store),
            key,
            settings.ports_domain,
            Peers(settings, bus),
            webhooks.opened_ranges(settings),
        )
        app, directory = create_app(backend), Directory(store, backend.peers)
        remote.serve(backend.peers, app)
        copying.serve(backend)
        await backend.peers.listen()
        edge = Edge(Front(Forwarder(app, backend), backend), backend)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(directory.run())
            await _serve_http(
                _as_https(edge) if settings.behind_tls else edge,
                listen_on(settings.listen, "SANDLOT_LISTEN"),
            )
    finally:
        await bus.close()
        store.pool.terminate()


def _as_https(app: Edge) -> Any:
    async def secured(scope: Any, receive: Any, send: Any) -> None:
        await app(scope | {"scheme": "https" if scope["type"] == "http" else "wss"}, receive, send)

    return secured


async def _serve_http(app: Any, listener: socket.socket) -> None:
    server = _Server(
        uvicorn.Config(
            app,
            http="httptools",
            ws="websockets-sansio",
            ws_max_size=wire.MAX_WEBSOCKET_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # Either side may rightly stop reading for long, and a pong would wait behind that.
            ws_ping_timeout=None,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
    )
    log.info("listening", address=listener.getsockname())
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving


def main() -> None:
    run_service("api", ApiSettings, serve)
