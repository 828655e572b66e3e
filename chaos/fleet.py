"""One region as it would be deployed: PostgreSQL, three NATS servers with TLS, S3, two hosts with
an api and a scheduler each, and workers that come in through `sandlot join`.
"""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address
from pathlib import Path

import httpx
from msgspec.structs import replace

from chaos.hosts import HUB, NETWORK, Daemon, Host, bridged, send
from sandlot_cli.stack import nats_server, postgres
from sandlot_cli.stack.plan import python_environ
from sandlot_cli.stack.processes import FOLDER, NATS_USER, Program
from sandlot_shared import keys
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.egress import authority
from sandlot_shared.settings import ControlSettings, load, variable_name
from sandlot_shared.store.workers import list_workers
from tests.head_start import claim_on_shared_volume, copy_empty_cluster
from tests.s3_fixtures import S3Server
from tests.stacks import Stack, eventually, with_store
from tests.support import DIRECT, FRUGAL_GO, vmm_pids

REGION = "fleet"
GRACE_S = 12
_API_PORT, _NATS_PORT, _ROUTE_PORT = 7900, 4222, 6222


def postgres_on_the_bridge(folder):
    """For a host of the bridge. It admits the bridge's other hosts without a password."""
    cluster = copy_empty_cluster(folder / "postgres")
    program = postgres.prepare(cluster, folder / "socket")
    with (cluster / "pg_hba.conf").open("a") as access:
        access.write(f"host all sandlot {NETWORK} trust\n")
    return replace(program, argv=[*program.argv, "--listen_addresses=*"])


class Worker:
    def __init__(self, worker_id, host, stack):
        self.id, self.host, self.stack = worker_id, host, stack

    def sandbox_ids(self):
        """Of its VMs, as its folder has them."""
        return set(vmm_pids(self.stack))


class Fleet:
    def __init__(self, folder, cleanup, slots, environ):
        self.folder, self.slots = folder, slots
        self.workers, self.destroyed = [], []
        self._cleanup, self._extra = cleanup, environ
        self._numbers = itertools.count(10)
        self._seed = accounts.new_account_seed()
        self.hosts = []
        self.postgres = self._start_postgres()
        self.nats = self._start_nats()
        self.bucket = self._start_s3()
        keys.write_key(folder / "region.key", keys.new_key())
        (folder / "account.seed").write_text(self._seed)
        settings = {
            "region": REGION,
            "database_url": f"postgresql://sandlot@{self.postgres.host.address}/sandlot",
            "nats_url": ",".join(f"tls://{e.host.address}:{_NATS_PORT}" for e in self.nats),
            "nats_ca_file": folder / "ca.pem",
            "nats_account_seed_file": folder / "account.seed",
            "encryption_key_file": folder / "region.key",
            "store_url": self.bucket["SANDLOT_STORE_URL"],
            "stream_replicas": 3,
            "worker_grace_s": GRACE_S,
            "pool_size": 1,
            "operation_timeout_s": 90,
            "transfer_timeout_s": 90,
            "collect_after_s": 2,
        }
        self.environ = {variable_name(name): str(value) for name, value in settings.items()}
        self.environ |= python_environ(os.environ) | environ
        self.schedulers, self.apis = [], []
        for number in (1, 2):
            host = self._host(f"control{number}")
            self.schedulers.append(self._service(host, "scheduler", subjects.scheduler_permissions))
            self.apis.append(self._service(host, "api", subjects.api_permissions))
        self.urls = [f"http://{each.host.address}:{_API_PORT}" for each in self.apis]
        self.api_key = self.new_tenant("default")

    @property
    def settings(self):
        """The scheduler's, whose NATS credentials can publish anything."""
        return load(ControlSettings, self.schedulers[0].program.environ)

    @property
    def daemons(self):
        return [self.postgres, *self.nats, *self.schedulers, *self.apis]

    def admin(self, *arguments, check=True):
        argv = [sys.executable, "-m", "sandlot_cli", "admin", *map(str, arguments)]
        result = subprocess.run(argv, env=self.environ, capture_output=True, text=True, timeout=500)
        assert not (check and result.returncode), result.stderr
        return result

    @eventually
    def new_tenant(self, name):
        self.postgres.revive()
        self.admin("tenant", "create", name)
        return self.admin("key", "create", name).stdout.strip()

    def add_worker(self):
        host = self._host(f"worker{len(self.hosts)}")
        stack = Stack(worker_slots=self.slots, egress_private_cidrs=NETWORK, egress_dns=HUB)
        stack.environ |= {
            k: v for k, v in self.bucket.items() if k.startswith("AWS_")
        } | self._extra
        self._cleanup.enter_context(stack)
        # The first makes its own base, so that sandboxes move between workers whose bases differ.
        if self.workers:
            claim_on_shared_volume(stack, host.name)
        invitation = self.admin("invite", host.name).stdout
        place = ("--listen", f"{host.address}:0", "--data-dir", stack.data_dir)
        with host.entered():
            stack.cli("join", "-", *place, input=invitation)
        self.workers.append(worker := Worker(host.name, host, stack))
        return worker

    def destroy(self, worker):
        """As if its machine had burnt: no last word, and nothing left of its disk."""
        self.workers.remove(worker)
        self.destroyed.append(worker.id)
        names = ("supervisor", "worker", "snapshotter")
        send([worker.stack.pid(name) for name in names], signal.SIGKILL)
        worker.stack.down(purge=True)

    def wipe_jetstream(self):
        for server in self.nats:
            server.kill()
        for server in self.nats:
            shutil.rmtree(Path(server.program.folder, "jetstream"), ignore_errors=True)
            server.start()

    @eventually
    def wait_until_ready(self):
        self.postgres.revive()
        for url in self.urls:
            assert httpx.get(f"{url}/readyz", **DIRECT).is_success
        listed = with_store(self.settings, list_workers)
        assert {each.id for each in self.workers} <= {each.id for each in listed if each.live}

    def _host(self, name):
        self.hosts.append(host := Host(name, next(self._numbers)))
        self._cleanup.callback(host.close)
        return host

    def _run(self, host, program):
        daemon = Daemon(host, program, self.folder / f"{program.name}@{host.name}.log")
        daemon.start()
        self._cleanup.callback(daemon.stop)
        return daemon

    def _start_postgres(self):
        program = postgres_on_the_bridge(self.folder)
        # Its user cannot enter this folder.
        program.argv.append("--unix_socket_directories=")
        return self._run(self._host("database"), program)

    def _start_nats(self):
        hosts, key = [self._host(f"nats{number}") for number in (1, 2, 3)], keys.new_key()
        (self.folder / "ca.pem").write_text(authority.root_certificate(key))
        issuer = authority.Issuer(
            authority.signing_seed(keys.worker_key(key, "nats")),
            authority.worker_certificate(key, "nats"),
        )
        routes = ",".join(f'"nats://{each.address}:{_ROUTE_PORT}"' for each in hosts)
        trust, servers = accounts.server_trust(self._seed), []
        for host in hosts:
            program = nats_server.prepare(folder := self.folder / host.name, 0, self._seed)
            (folder / "tls.pem").write_bytes(issuer.chain_and_key(IPv4Address(host.address)))
            (folder / "server.conf").write_text(
                f'{trust}server_name: {host.name}\nlisten: "{host.address}:{_NATS_PORT}"\n'
                f'ping_interval: "5s"\ntls {{cert_file: $TLS_FILE, key_file: $TLS_FILE}}\n'
                f'cluster {{name: bus, listen: "{host.address}:{_ROUTE_PORT}", routes: [{routes}]}}'
            )
            for path in folder.iterdir():
                os.chown(path, NATS_USER.uid, NATS_USER.gid)
            environ = {"TLS_FILE": f"{FOLDER}/tls.pem", **FRUGAL_GO}
            servers.append(self._run(host, replace(program, environ=environ)))
        return servers

    def _start_s3(self):
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.s3 = S3Server(folder, HUB)
        self._cleanup.callback(self.s3.close)
        self.s3.start()
        return self.s3.new_bucket()

    def _service(self, host, name, permissions):
        credentials = self.folder / f"{name}.creds"
        credentials.write_text(accounts.issue_credentials(self._seed, name, permissions(REGION)))
        environ = self.environ | {
            "SANDLOT_NATS_CREDENTIALS_FILE": str(credentials),
            "SANDLOT_LISTEN": f"{host.address}:{_API_PORT}",
        }
        argv = [sys.executable, "-m", "sandlot_cli", "serve", name]
        return self._run(host, Program(name=name, argv=argv, environ=environ))


@contextmanager
def running_fleet(folder, workers, slots, environ=None):
    """`folder` keeps the logs. `environ` goes to every service."""
    with bridged(), ExitStack() as cleanup:
        fleet = Fleet(folder, cleanup, slots, environ or {})
        for _ in range(workers):
            fleet.add_worker()
        fleet.wait_until_ready()
        try:
            yield fleet
        finally:
            for worker in fleet.workers:
                shutil.copytree(worker.stack.data_dir / "logs", folder / f"logs-of-{worker.id}")
