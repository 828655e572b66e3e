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
import time
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Address
from pathlib import Path

import httpx
from msgspec.structs import replace

from sandlot_cli.stack.down import shutdown
from sandlot_cli.stack.host.processes import FOLDER, NATS_USER, Program
from sandlot_cli.stack.up import nats_server, postgres
from sandlot_cli.stack.up.plan import python_environ
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import authority, keys
from sandlot_shared.runtime.settings import ControlSettings, load, variable_name
from sandlot_shared.store.state.workers import list_workers
from tests.chaos.bucket_proxy import BucketProxy
from tests.chaos.hosts import BRIDGE_ADDRESS, NETWORK, Daemon, Host, bridged, send
from tests.prebuilt import claim_on_shared_datastore, copy_empty_cluster
from tests.s3_fixtures import S3Server
from tests.stacks import Stack, eventually, with_store
from tests.support import DIRECT, FRUGAL_GO, vmm_pids

REGION = "fleet"
GRACE_S = 12
_VOLUME_GIB = 8
_API_PORT, _NATS_PORT, _ROUTE_PORT = 7900, 4222, 6222


def postgres_on_the_bridge(folder):
    """A PostgreSQL that admits the bridge's hosts without a password."""
    cluster = copy_empty_cluster(folder / "postgres")
    program = postgres.prepare(cluster, folder / "socket")
    with (cluster / "pg_hba.conf").open("a") as access:
        access.write(f"host all sandlot {NETWORK} trust\n")
    return replace(program, argv=[*program.argv, "--listen_addresses=*"])


class Worker:
    def __init__(self, worker_id, host, stack):
        self.id, self.host, self.stack = worker_id, host, stack

    def sandbox_ids(self):
        """The sandboxes that have a VM here, read from the worker's folder."""
        return set(vmm_pids(self.stack))

    @property
    def volume(self):
        return self.stack.data_dir / "worker" / "volume"

    @property
    def has_own_volume(self):
        """True if the volume is a small file system that nothing else uses, so it may be filled."""
        return os.path.ismount(self.volume)

    def cut_power(self):
        """Kills everything without warning. Returns the sandboxes whose VMs went with it."""
        names = ("supervisor", "worker", "snapshotter")
        send([self.stack.pid(name) for name in names], signal.SIGKILL)
        held = self.sandbox_ids()
        shutdown.take_down(self.stack.data_dir)
        return held


class Fleet:
    def __init__(self, folder, cleanup, slots, environ):
        self.folder, self.slots = folder, slots
        self.workers, self.destroyed = [], []
        self.rebooted = {}
        """For each sandbox that has lost its VM to a reboot, when that last happened."""
        self.bucket_proxy = BucketProxy()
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
        """The scheduler's settings, whose NATS credentials can publish anything."""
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
        stack = Stack(
            worker_slots=self.slots,
            egress_private_cidrs=NETWORK,
            egress_dns=BRIDGE_ADDRESS,
            volume_gib=_VOLUME_GIB,
        )
        stack.environ |= {
            k: v for k, v in self.bucket.items() if k.startswith("AWS_")
        } | self._extra
        self._cleanup.enter_context(stack)
        # One worker builds its own base, so that sandboxes move between workers whose bases differ.
        if any(not each.volume.is_symlink() for each in self.workers):
            claim_on_shared_datastore(stack, host.name)
        self.join(worker := Worker(host.name, host, stack))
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
        # PostgreSQL's user cannot enter this folder, so it gets no Unix socket.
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
        self.s3 = S3Server(folder, BRIDGE_ADDRESS)
        self._cleanup.callback(self.s3.close)
        self.s3.start()
        endpoint = self._cleanup.enter_context(self.bucket_proxy.serving(self.s3.endpoint))
        return self.s3.new_bucket() | dict.fromkeys(
            ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint
        )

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
