"""A real PostgreSQL, NATS, api and scheduler, with simulated workers."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import asyncpg
import tenacity

from bench.scale.servers import Servers
from bench.scale.workers import WORKERS
from sandlot import Client
from sandlot_shared.store.config import tenants
from sandlot_shared.store.connect import open_store

_REGION = "local"
_retry = tenacity.retry(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(120))


class ControlPlane:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._servers = servers = Servers(folder, cleanup)
        self.database_url, self.url = servers.database_url, servers.url
        for name in ("api", "scheduler"):
            servers.add_python(name, "-m", f"sandlot_{name}")
        servers.add_python("workers", str(Path(__file__).with_name("workers.py")))
        self.api_key = asyncio.run(self._first_key())

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            for name in ("api", "scheduler", "workers"):
                self._servers.start(name, cleanup)
            self.client = cleanup.enter_context(Client(self.url, self.api_key))
            self._wait_for_workers(self.value_of("SELECT now()::text"))
            yield

    def restart_scheduler(self) -> None:
        self._servers.kill_and_restart("scheduler")

    def value_of(self, query: str, *values: object):
        async def ask():
            connection = await asyncpg.connect(self.database_url)
            try:
                return await connection.fetchval(query, *values)
            finally:
                await connection.close()

        return asyncio.run(ask())

    @_retry
    def _wait_for_workers(self, since: str) -> None:
        """Until each has sent heartbeats for some seconds, so that the start-up load is over."""
        heard = "SELECT count(*) FROM workers WHERE live_until > $1::text::timestamptz + '23 s'"
        assert self.value_of(heard, since) == WORKERS

    async def _first_key(self) -> str:
        store = await open_store(self.database_url, _REGION)
        try:
            return (await tenants.issue_key(store, await tenants.ensure_tenant(store, "bench"))).key
        finally:
            await store.close()
