"""One region as it would be deployed: PostgreSQL with a standby, three NATS servers with TLS, a
bucket, two hosts with an api and a scheduler each, and workers that come in through `sandlot join`.
"""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from ipaddress import IPv4Address
from pathlib import Path

import httpx
from msgspec.structs import replace

from sandlot_cli.stack.down import shutdown
from sandlot_cli.stack.host.processes import FOLDER, NATS_USER, Program
from sandlot_cli.stack.up import nats_server
from sandlot_cli.stack.up.plan import python_environ
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import authority, keys
from sandlot_shared.runtime.settings import ControlSettings, load, variable_name
from sandlot_shared.store.state.workers import list_workers
from tests.chaos.database import Database
from tests.chaos.hosts import BRIDGE_ADDRESS, NETWORK, send
from tests.chaos.site import open_site
from tests.prebuilt import claim_on_shared_datastore
from tests.stacks import Stack, eventually, with_store
from tests.support import DIRECT, FRUGAL_GO, vmm_pids

REGION = "fleet"
GRACE_S = 12
_DATASTORE_GIB = 8
_API_PORT, _NATS_PORT, _ROUTE_PORT = 7900, 4222, 6222


class Worker:
    def __init__(self, worker_id, host, stack):
        self.id, self.host, self.stack = worker_id, host, stack

    def sandbox_ids(self):
        """The sandboxes that have a VM here, read from the worker's folder."""
        return set(vmm_pids(self.stack))

    @property
    def datastore(self):
        return self.stack.data_dir / "worker" / "volume"

    @property
    def has_own_datastore(self):
        """True if it is a small file system that nothing else uses, so it may be filled."""
        return os.path.ismount(self.datastore)

    def cut_power(self):
        """Kills everything without warning. Returns the sandboxes whose VMs went with it."""
        names = ("supervisor", "worker", "snapshotter")
        send([self.stack.pid(name) for name in names], signal.SIGKILL)
        held = self.sandbox_ids()
        shutdown.take_down(self.stack.data_dir)
        return held


class Fleet:
    def __init__(self, site, slots, environ=None, region=REGION, is_redundant=True):
        """Starts the servers. `environ` goes to every service.

        A region that is not redundant has one of each server and service.
        """
        self.site, self.region, self.slots = site, region, slots
        self.folder = site.folder / region
        self.folder.mkdir()
        self.hosts, self.workers, self.destroyed = [], [], []
        self.rebooted = {}
        """For each sandbox that has lost its VM to a reboot, when that last happened."""
        self.extra_environ = dict(environ or {})
        self.account_seed = accounts.new_account_seed()
        self.bucket = site.new_bucket()
        databases, buses, controls = (2, 3, 2) if is_redundant else (1, 1, 1)
        self.database = Database(site, self.folder, self._hosts("database", databases))
        self.bus_hosts, self._controls = (
            self._hosts("nats", buses),
            self._hosts("control", controls),
        )
        self.urls = [f"http://{each.address}:{_API_PORT}" for each in self._controls]
        self.nats, self.schedulers, self.apis = [], [], []
        self._is_redundant, self._worker_numbers = is_redundant, itertools.count(1)

    def start(self, leaf_nodes=None):
        """`leaf_nodes` is the part of NATS's configuration that links it to other regions."""
        self.nats = self._start_nats(leaf_nodes)
        keys.write_key(self.folder / "region.key", keys.new_key())
        (self.folder / "account.seed").write_text(self.account_seed)
        settings = {
            "region": self.region,
            "database_url": self.database.url,
            "nats_url": ",".join(f"tls://{e.host.address}:{_NATS_PORT}" for e in self.nats),
            "nats_ca_file": self.folder / "ca.pem",
            "nats_account_seed_file": self.folder / "account.seed",
            "encryption_key_file": self.folder / "region.key",
            "store_url": self.bucket["SANDLOT_STORE_URL"],
            "stream_replicas": len(self.nats),
            "worker_grace_s": GRACE_S,
            "pool_size": 1,
            "operation_timeout_s": 90,
            "transfer_timeout_s": 90,
            "collect_after_s": 2,
        }
        self.environ = {variable_name(name): str(value) for name, value in settings.items()}
        self.environ |= python_environ(os.environ) | self.extra_environ
        for host in self._controls:
            self.schedulers.append(self._service(host, "scheduler", subjects.scheduler_permissions))
            self.apis.append(self._service(host, "api", subjects.api_permissions))

    @property
    def settings(self):
        """The scheduler's settings, whose NATS credentials can publish anything."""
        return load(ControlSettings, self.schedulers[0].program.environ)

    @property
    def daemons(self):
        return [*self.database.servers, *self.nats, *self.schedulers, *self.apis]

    def admin(self, *arguments, check=True):
        argv = [sys.executable, "-m", "sandlot_cli", "admin", *map(str, arguments)]
        result = subprocess.run(argv, env=self.environ, capture_output=True, text=True, timeout=500)
        assert not (check and result.returncode), result.stderr
        return result

    @eventually
    def new_tenant(self, name):
        self.database.revive()
        self.admin("tenant", "create", name)
        return self.admin("key", "create", name).stdout.strip()

    @eventually
    def as_operator(self, method, path, body=None):
        url = f"{self.urls[0]}/v1/admin{path}"
        headers = {"Authorization": f"Bearer {self.operator_key}"}
        answer = httpx.request(method, url, json=body, headers=headers, timeout=60, **DIRECT)
        assert answer.is_success, answer.text
        return answer

    def add_worker(self):
        host = self._host(f"worker{next(self._worker_numbers)}")
        stack = Stack(
            worker_slots=self.slots,
            egress_private_cidrs=NETWORK,
            egress_dns=BRIDGE_ADDRESS,
            volume_gib=_DATASTORE_GIB,
        )
        stack.environ |= {k: v for k, v in self.bucket.items() if k.startswith("AWS_")}
        stack.environ |= self.extra_environ | self.site.clocks.for_service(host)
        self.site.cleanup.enter_context(stack)
        worker = Worker(host.name, host, stack)
        self.site.cleanup.callback(self._keep_logs, worker)
        # One worker builds its own base, so that sandboxes move between workers whose bases differ.
        if not self._is_redundant or any(not e.datastore.is_symlink() for e in self.workers):
            claim_on_shared_datastore(stack, host.name)
        self.join(worker)
        self.workers.append(worker)
        return worker

    def reboot(self, worker):
        """Its VMs are gone, with all that they had not written to their disks."""
        began_at = time.time()
        self.rebooted |= dict.fromkeys(worker.cut_power(), began_at)
        self.join(worker)

    def join(self, worker):
        invitation = self.admin("invite", worker.id).stdout
        place = ("--listen", f"{worker.host.address}:0", "--data-dir", worker.stack.data_dir)
        with worker.host.entered():
            worker.stack.cli("join", "-", *place, input=invitation)

    def destroy(self, worker):
        """Kills the worker without warning, and deletes its disk."""
        self.workers.remove(worker)
        self.destroyed.append(worker.id)
        worker.cut_power()
        self._keep_logs(worker)
        worker.stack.down(purge=True)

    def wipe_jetstream(self):
        for server in self.nats:
            server.kill()
        for server in self.nats:
            shutil.rmtree(Path(server.program.folder, "jetstream"), ignore_errors=True)
            server.start()

    @eventually
    def wait_until_ready(self):
        self.database.revive()
        for url in self.urls:
            assert httpx.get(f"{url}/readyz", **DIRECT).is_success
        listed = with_store(self.settings, list_workers)
        assert {each.id for each in self.workers} <= {each.id for each in listed if each.live}

    def _host(self, name):
        self.hosts.append(host := self.site.host(f"{self.region}-{name}"))
        return host

    def _hosts(self, name, count):
        return [self._host(f"{name}{number + 1}") for number in range(count)]

    def _run(self, host, program):
        (daemon := self.site.daemon(host, program)).start()
        return daemon

    def _start_nats(self, leaf_nodes):
        hosts, key = self.bus_hosts, keys.new_key()
        (self.folder / "ca.pem").write_text(authority.root_certificate(key))
        issuer = authority.Issuer(
            authority.signing_seed(keys.worker_key(key, "nats")),
            authority.worker_certificate(key, "nats"),
        )
        routes = ",".join(f'"nats://{each.address}:{_ROUTE_PORT}"' for each in hosts)
        trust, servers = accounts.server_trust(self.account_seed), []
        for host in hosts:
            program = nats_server.prepare(folder := self.folder / host.name, 0, self.account_seed)
            (folder / "tls.pem").write_bytes(issuer.chain_and_key(IPv4Address(host.address)))
            lines = [
                f'{trust}server_name: {host.name}\nlisten: "{host.address}:{_NATS_PORT}"',
                'ping_interval: "5s"\ntls {cert_file: $TLS_FILE, key_file: $TLS_FILE}',
                f"jetstream {{domain: {self.region}}}",
            ]
            if len(hosts) > 1:
                own = f'listen: "{host.address}:{_ROUTE_PORT}"'
                lines.append(f"cluster {{name: {self.region}, {own}, routes: [{routes}]}}")
            if leaf_nodes:
                lines.append(f"leafnodes {{{leaf_nodes}}}")
            (folder / "server.conf").write_text("\n".join(lines))
            for path in folder.iterdir():
                os.chown(path, NATS_USER.uid, NATS_USER.gid)
            environ = {"TLS_FILE": f"{FOLDER}/tls.pem", **FRUGAL_GO}
            servers.append(self._run(host, replace(program, environ=environ)))
        return servers

    def _service(self, host, name, permissions):
        credentials = self.folder / f"{name}.creds"
        allowed = permissions(self.region)
        credentials.write_text(accounts.issue_credentials(self.account_seed, name, allowed))
        environ = self.environ | self.site.clocks.for_service(host)
        environ |= {
            "SANDLOT_NATS_CREDENTIALS_FILE": str(credentials),
            "SANDLOT_LISTEN": f"{host.address}:{_API_PORT}",
        }
        argv = [sys.executable, "-m", "sandlot_cli", "serve", name]
        return self._run(host, Program(name=name, argv=argv, environ=environ))

    def _keep_logs(self, worker):
        if (logs := worker.stack.data_dir / "logs").exists():
            shutil.copytree(logs, self.site.folder / f"logs-of-{worker.id}", dirs_exist_ok=True)


@contextmanager
def running_fleet(folder, workers, slots, environ=None):
    """One region alone. `folder` keeps the logs."""
    with open_site(folder) as site:
        fleet = Fleet(site, slots, environ)
        fleet.start()
        fleet.api_key = fleet.new_tenant("default")
        for _ in range(workers):
            fleet.add_worker()
        fleet.wait_until_ready()
        yield fleet
