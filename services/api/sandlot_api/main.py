"""The api's process."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from sandlot_api.e2b.addressing import Addresser
from sandlot_api.e2b.dispatch import E2bDispatcher
from sandlot_api.http import server, tls
from sandlot_api.http.app import create_app
from sandlot_api.http.caller import Backend
from sandlot_api.http.key_watcher import KeyWatcher
from sandlot_api.ports.proxy import PortProxy
from sandlot_api.regions import copying, keeping, ownership, remote, template_copies, usage
from sandlot_api.regions.config_sync import ConfigSync
from sandlot_api.regions.duplicates import DuplicateResolver
from sandlot_api.regions.forwarding import Forwarder
from sandlot_api.regions.peers import Peers
from sandlot_api.regions.replication import Replicator
from sandlot_api.usecases.event_waiters import EventWaiters
from sandlot_api.usecases.worker_cache import WorkerCache
from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.events import EventPublisher
from sandlot_shared.bus.subjects import API
from sandlot_shared.protocol import webhooks
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_shared.runtime.retries import retry_forever
from sandlot_shared.runtime.service import listen_on, run_service
from sandlot_shared.runtime.settings import ApiSettings
from sandlot_shared.store import OUTAGES, open_store
from sandlot_shared.store.config import rekeying
from sandlot_shared.store.config.operator_keys import register_first
from sandlot_shared.store.log import activity

log = structlog.get_logger()

_FLUSH_S = 2


async def serve(settings: ApiSettings) -> None:
    key = keys.read_key(settings.encryption_key_file)
    files = settings.tls_cert_file, settings.tls_key_file
    certificate = tls.Certificate(*files) if any(files) else None
    bus = Bus(settings, API)
    store = await open_store(
        settings.database_url, settings.region, patience_s=None, publisher=EventPublisher(bus)
    )
    await rekeying.require_key(store, key, settings.encryption_key_file)
    await retry_forever("registering the operator's key", partial(register_first, store, key))
    store.pool.fails_fast = True
    store.queue_limit = settings.tenant_queue_limit
    await bus.connect()
    event_waiters = EventWaiters()
    await event_waiters.listen(bus)
    transfers = ActivityBuffer(partial(activity.append_from_api, store))
    try:
        peers = Peers(settings, bus)
        backend = Backend(
            store,
            bus,
            event_waiters,
            WorkerCache(store),
            KeyWatcher(store),
            key,
            settings.ports_domain,
            peers,
            ConfigSync(store, peers, key),
            webhooks.allowed_private_ranges(settings),
            settings.checkpoint_every_s,
            transfers,
        )
        app = create_app(backend)
        dispatcher = Forwarder(
            E2bDispatcher(PortProxy(app, backend), backend), backend, Addresser(backend)
        )
        duplicates = DuplicateResolver(backend)
        remote.serve(backend.peers, server.tracked(dispatcher))
        copying.serve(backend)
        template_copies.serve(backend)
        usage.serve(backend)
        keeping.serve(backend)
        ownership.serve(backend)
        fence, replicator = backend.fence, Replicator(backend)
        await backend.peers.listen()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(duplicates.run())
            tasks.create_task(backend.config_sync.run())
            tasks.create_task(fence.run())
            tasks.create_task(replicator.run())
            tasks.create_task(keeping.run(backend))
            tasks.create_task(transfers.run())
            tasks.create_task(backend.key_watcher.run())
            listener = listen_on(settings.listen, "SANDLOT_LISTEN")
            # Or a key that was revoked while this region was down would work for a moment.
            await backend.config_sync.catch_up(peers.others)
            log.info("listening", address=listener.getsockname())
            await server.serve(
                _as_https(dispatcher) if settings.behind_tls else dispatcher, listener, certificate
            )
    finally:
        with suppress(*OUTAGES):
            await asyncio.wait_for(transfers.flush(), _FLUSH_S)
        await bus.close()
        store.pool.terminate()


def _as_https(app: Forwarder) -> Any:
    async def secured(scope: Any, receive: Any, send: Any) -> None:
        await app(scope | {"scheme": "https" if scope["type"] == "http" else "wss"}, receive, send)

    return secured


def main() -> None:
    run_service("api", ApiSettings, serve)
