"""Regions without VMs. Each has a real database, NATS server, api and scheduler.

The worker is that of `tests.bus`. Each NATS server is a leaf of one hub, through a link of its own.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
from msgspec.structs import replace

from sandlot_cli.stack.configuration import Leaf
from sandlot_cli.stack.host.ports import free_port
from sandlot_cli.stack.up import nats_server
from sandlot_scheduler.delivery.topology import Topology
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.bus.connection import Bus
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import ServiceSettings, variable_name
from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from tests.bus.conftest import SimulatedWorker, until
from tests.regions.link import Link
from tests.support import DIRECT, FRUGAL_GO

SERVICES = ("api", "scheduler")


class Cell:
    """One region, with its `store`, `bus` (a scheduler's), `worker` and `link` to the others."""

    def __init__(self, name, folder):
        self.name, self.folder, self.port = name, folder / name, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.encryption_key = keys.new_key()
        self.crash_points = self.folder / "crash-points"
        self.processes = {}
        self.settings = {}
        """The services' settings. A change holds from their next start."""

    async def start(self, *services):
        """Starts those of the services that do not run, by default both, and waits for them."""
        for service in services or SERVICES:
            if service not in self.processes or self.processes[service].poll() is not None:
                self._spawn(service)

        async def is_ready():
            for name in services or SERVICES:
                assert self.processes[name].poll() is None, self.log(name)
            with suppress(httpx.TransportError):
                return self.worker.reply and (await http.get("/healthz")).is_success

        async with httpx.AsyncClient(base_url=self.url, **DIRECT) as http:
            await until(is_ready)

    def kill(self, *services):
        for service in services or list(self.processes):
            self.processes[service].kill()
            self.processes[service].wait()

    def log(self, service):
        return (self.folder / f"{service}.log").read_text()

    def _spawn(self, service):
        settings = self.settings | {"nats_credentials_file": self._credentials[service]}
        environ = os.environ | {variable_name(k): str(value) for k, value in settings.items()}
        argv = [sys.executable, "-m", f"sandlot_{service}"]
        with open(self.folder / f"{service}.log", "a") as log:
            self.processes[service] = subprocess.Popen(argv, env=environ, stderr=log)

    async def open(self, servers, hub_port, settings, cleanup):
        name, seed, nats_port = self.name, servers.account_seed_file.read_text(), free_port()
        self.folder.mkdir(0o711)
        self.crash_points.mkdir()
        self.link = await cleanup.enter_async_context(Link(hub_port).listening())
        of_leaf = accounts.issue_credentials(seed, name, subjects.leaf_permissions())
        leaf = Leaf(name, self.link.port, of_leaf)
        _start_nats(self.folder / "nats", nats_port, seed, leaf, cleanup)
        keys.write_key(self.folder / "key", self.encryption_key)
        self._credentials = {
            service: servers.credentials(getattr(subjects, f"{service}_permissions")(name))
            for service in SERVICES
        }
        self.settings = {
            "region": name,
            "nats_url": nats_server.url(nats_port),
            "database_url": servers.new_database(),
            "encryption_key_file": self.folder / "key",
            "listen": f"127.0.0.1:{self.port}",
            "crash_points_dir": self.crash_points,
            **settings,
        }
        self.store = await open_store(self.settings["database_url"], name)
        cleanup.push_async_callback(self.store.close)
        of_bus = ServiceSettings(
            region=name,
            nats_url=self.settings["nats_url"],
            nats_credentials_file=self._credentials["scheduler"],
        )
        self.bus = Bus(of_bus, subjects.SCHEDULER)
        await self.bus.connect()
        cleanup.push_async_callback(self.bus.close)
        await Topology(self.bus).ensure("w")
        self.worker = SimulatedWorker(self.bus, self.store.database_id, slots=1000)
        cleanup.callback(asyncio.create_task(self.worker.run()).cancel)
        cleanup.callback(self.kill)


class Cells:
    """The regions, in order and as attributes: `eu, us = cells` or `cells.us`."""

    def __init__(self, cells, cleanup):
        self._cells, self._cleanup = cells, cleanup
        vars(self).update({cell.name: cell for cell in cells})

    def __iter__(self):
        return iter(self._cells)

    def cut(self, cell=None):
        """Cuts one region off, by default the last. `cell.link.stall()` does it silently."""
        (cell or self._cells[-1]).link.cut()

    async def heal(self):
        """Heals every link, starts every service that is down, and waits until all can talk."""
        for cell in self:
            cell.link.heal()
        await asyncio.gather(*(cell.start() for cell in self))
        await self.until_linked(self.tenant)

    async def until_linked(self, tenant):
        async def is_linked():
            for http in tenant.api.values():
                answer = await http.get("/v1/sandboxes", params={"regions": "all", "limit": 1})
                if not answer.is_success or answer.json().get("unreachable_regions"):
                    return False
            return True

        await until(is_linked)

    async def new_tenant(self, home=None):
        """Has `id`, `name`, `key`, and a client for each region: `tenant.eu`, `tenant.api["eu"]`.

        Its home is by default the first region. Its key works in all by the time this returns.
        """
        store, name = (home or self._cells[0]).store, f"t{uuid.uuid4().hex[:8]}"
        tenant_id = await tenants.ensure_tenant(store, name)
        key = (await tenants.issue_key(store, tenant_id)).key
        headers = {"Authorization": f"Bearer {key}", "X-API-Key": key}
        api = {
            cell.name: await self._cleanup.enter_async_context(
                httpx.AsyncClient(base_url=cell.url, headers=headers, timeout=120, **DIRECT)
            )
            for cell in self
        }
        tenant = SimpleNamespace(id=tenant_id, name=name, key=key, api=api, **api)
        await self.until_linked(tenant)
        return tenant


@asynccontextmanager
async def running_cells(servers, names=("eu", "us"), **settings):
    """Starts linked regions with these settings. `cells.tenant` is at home in the first."""
    async with AsyncExitStack() as cleanup:
        # Not pytest's folder, which is closed to the user that NATS runs as.
        folder = Path(tempfile.mkdtemp(prefix="sandlot-cells-", dir="/tmp"))
        cleanup.callback(shutil.rmtree, folder)
        folder.chmod(0o711)
        hub, seed = Leaf("hub", free_port()), servers.account_seed_file.read_text()
        _start_nats(folder / "hub", free_port(), seed, hub, cleanup)
        keys.write_key(folder / "peer.key", keys.new_key())
        members = [Cell(name, folder) for name in names]
        shared = {
            "regions": ",".join(f"{cell.name}={cell.url}" for cell in members),
            "peer_key_file": folder / "peer.key",
        }
        for cell in members:
            await cell.open(servers, hub.port, shared | settings, cleanup)
        await asyncio.gather(*(cell.start() for cell in members))
        cells = Cells(members, cleanup)
        cells.tenant = await cells.new_tenant()
        yield cells


def _start_nats(folder, port, seed, leaf, cleanup):
    program = nats_server.prepare(folder, port, seed, leaf)
    if leaf.hub_credentials is None:
        # A leaf would otherwise learn the hub's own port, and go round a link that is cut.
        (refusing := cleanup.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        elsewhere = f'leafnodes {{advertise: "127.0.0.1:{refusing.getsockname()[1]}", '
        conf = folder / "server.conf"
        conf.write_text(conf.read_text().replace("leafnodes {", elsewhere))
    with open(folder.with_suffix(".log"), "wb") as log:
        server = replace(program, environ=program.environ | FRUGAL_GO).start(log)
    cleanup.callback(server.wait, 60)
    cleanup.callback(server.kill)
