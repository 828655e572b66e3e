"""A real PostgreSQL, NATS, api and scheduler, with simulated workers."""

import asyncio
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import asyncpg
import tenacity

from bench.scale.servers import Servers
from bench.scale.workers import WORKERS
from sandlot import Client

# It runs in the plane's own Python, because opening the store migrates it.
_NEW_TENANTS = """
import asyncio, json, os, sys
from sandlot_shared.domain.placement import Quota
from sandlot_shared.store.config import quotas, tenants
from sandlot_shared.store.connect import open_store

async def main():
    store = await open_store(os.environ["SANDLOT_DATABASE_URL"], "local")
    for name, quota in json.loads(sys.argv[1]).items():
        tenant_id = await tenants.ensure_tenant(store, name)
        await quotas.put(store, tenant_id, Quota(sandboxes=quota))
        print((await tenants.issue_key(store, tenant_id)).key)
    await store.close()

asyncio.run(main())
"""
_retry = tenacity.retry(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(120))


class ControlPlane:
    def __init__(self, folder: Path, cleanup: ExitStack, python: str = sys.executable) -> None:
        self._servers = servers = Servers(folder, cleanup, python)
        self.database_url, self.url = servers.database_url, servers.url
        for name in ("api", "scheduler"):
            servers.add_python(name, "-m", f"sandlot_{name}")
        servers.add_python("second-scheduler", "-m", "sandlot_scheduler")
        servers.add_python("workers", str(Path(__file__).with_name("workers.py")))
        self.cpu_s = servers.cpu_s
        (self.api_key,) = self.new_tenants({"bench": None})

    def new_tenants(self, quotas: dict[str, int | None]) -> list[str]:
        """Takes each one's name and its quota of sandboxes. Returns their keys."""
        return self._servers.run_python("-c", _NEW_TENANTS, json.dumps(quotas)).split()

    @contextmanager
    def running(self, *more: str) -> Iterator[None]:
        with ExitStack() as cleanup:
            for name in ("api", "scheduler", *more, "workers"):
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
        self.client.sandboxes(limit=1)  # The api listens too.
