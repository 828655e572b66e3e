"""A real PostgreSQL, NATS, api and scheduler, with simulated workers."""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import asyncpg
import tenacity

from bench.scale.workers import WORKERS
from sandlot import Client
from sandlot_cli.stack import nats_server, postgres
from sandlot_cli.stack.plan import python_environ
from sandlot_cli.stack.ports import free_port
from sandlot_cli.stack.processes import Child, Program
from sandlot_shared import keys
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.store import open_store, tenants

_REGION = "local"
_patiently = tenacity.retry(wait=tenacity.wait_fixed(0.2), stop=tenacity.stop_after_delay(120))


class Cell:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        folder.mkdir()
        folder.parent.chmod(0o755)
        self._folder, self._children = folder, dict[str, Child]()
        seed, nats_port, port = accounts.new_account_seed(), free_port(), free_port()
        self.database_url = postgres.database_url(folder / "socket")
        self.url = f"http://127.0.0.1:{port}"
        keys.write_key(folder / "key", keys.new_key())
        everything = subjects.Permissions([">"], [">"])
        (folder / "creds").write_text(accounts.issue_credentials(seed, "bench", everything))
        environ = python_environ(os.environ) | {
            "SANDLOT_DATABASE_URL": self.database_url,
            "SANDLOT_NATS_URL": nats_server.url(nats_port),
            "SANDLOT_NATS_CREDENTIALS_FILE": str(folder / "creds"),
            "SANDLOT_ENCRYPTION_KEY_FILE": str(folder / "key"),
            "SANDLOT_LISTEN": f"127.0.0.1:{port}",
        }
        workers = [sys.executable, str(Path(__file__).with_name("workers.py"))]
        programs = [
            postgres.prepare(folder / "postgres", folder / "socket"),
            nats_server.prepare(folder / "nats", nats_port, seed),
            *(
                Program(name=name, argv=[sys.executable, "-m", f"sandlot_{name}"], environ=environ)
                for name in ("api", "scheduler")
            ),
            Program(name="workers", argv=workers, environ=environ),
        ]
        self._programs = {each.name: each for each in programs}
        for name in ("postgres", "nats"):
            self._start(name)
            cleanup.callback(self._stop, name)
        self.api_key = asyncio.run(self._first_key())

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            for name in ("api", "scheduler", "workers"):
                self._start(name)
                cleanup.callback(self._stop, name)
            self.client = cleanup.enter_context(Client(self.url, self.api_key))
            self._wait_for_workers(self.value_of("SELECT now()::text"))
            yield

    def restart_scheduler(self) -> None:
        self._children["scheduler"].kill()
        self._children["scheduler"].wait()
        self._start("scheduler")

    def value_of(self, query: str, *values: object):
        async def ask():
            connection = await asyncpg.connect(self.database_url)
            try:
                return await connection.fetchval(query, *values)
            finally:
                await connection.close()

        return asyncio.run(ask())

    @_patiently
    def _wait_for_workers(self, since: str) -> None:
        """Until each has been heard for some seconds, so that the first rush is over."""
        heard = "SELECT count(*) FROM workers WHERE live_until > $1::text::timestamptz + '23 s'"
        assert self.value_of(heard, since) == WORKERS

    async def _first_key(self) -> str:
        store = await open_store(self.database_url, _REGION)
        try:
            return (await tenants.issue_key(store, await tenants.ensure_tenant(store, "bench"))).key
        finally:
            await store.close()

    def _start(self, name: str) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._children[name] = self._programs[name].start(log)

    def _stop(self, name: str) -> None:
        self._children[name].send_signal(self._programs[name].stop_signal)
        self._children[name].wait()
