"""One PostgreSQL and one NATS for the session: in containers if Docker can, else local binaries.

To isolate them, each test gets its own database, and its own region on NATS.
"""

import asyncio
import itertools
import shutil
import tempfile
import uuid
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import asyncpg
import docker
import pytest
from msgspec.structs import replace
from tenacity import retry, stop_after_delay, wait_fixed

from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.ports import free_port
from sandlot_cli.stack.up import nats_server, postgres
from sandlot_scheduler.delivery.topology import Topology
from sandlot_shared.bus import subjects
from sandlot_shared.bus.accounts import issue_credentials, new_account_seed, server_trust
from sandlot_shared.bus.connection import Bus
from sandlot_shared.runtime.settings import ServiceSettings
from tests.prebuilt import copy_empty_cluster
from tests.support import FRUGAL_GO, run_in_thread

POSTGRES_IMAGE = "postgres:15-alpine"
NATS_IMAGE = "nats:2.15-alpine"


@dataclass
class Servers:
    folder: Path
    account_seed_file: Path
    nats_url: str
    database_url: str
    _numbers: itertools.count = field(default_factory=itertools.count)

    def new_database(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        _execute(self.database_url, f"CREATE DATABASE {name}")
        server, _, rest = self.database_url.partition("?")
        return f"{server.rpartition('/')[0]}/{name}" + (f"?{rest}" if rest else "")

    def credentials(self, permissions):
        """The path, as a string, of a new credentials file with these permissions."""
        name = f"user-{next(self._numbers)}"
        text = issue_credentials(self.account_seed_file.read_text(), name, permissions)
        return str(write_file(self.folder / f"{name}.creds", text))


@pytest.fixture(scope="session")
def servers():
    with ExitStack() as cleanup:
        # Not pytest's folder: a socket's path must be short, and open to the services' users.
        folder = Path(tempfile.mkdtemp(prefix="sandlot-servers-", dir="/tmp"))
        cleanup.callback(shutil.rmtree, folder)
        folder.chmod(0o711)
        seed = new_account_seed()
        start = _in_containers if _docker_has_images() else _from_binaries
        database_url, nats_url = cleanup.enter_context(start(folder, seed))
        _wait_until_serving(database_url, nats_url)
        yield Servers(folder, write_file(folder / "account.seed", seed), nats_url, database_url)


@pytest.fixture
async def bus(servers):
    """A scheduler's connection to a new region, with the streams and worker `w`'s consumers."""
    region = f"t{uuid.uuid4().hex[:8]}"
    credentials = servers.credentials(subjects.scheduler_permissions(region))
    settings = ServiceSettings(
        region=region, nats_url=servers.nats_url, nats_credentials_file=credentials
    )
    await (bus := Bus(settings, subjects.SCHEDULER)).connect()
    await Topology(bus).ensure("w")
    yield bus
    await bus.close()


def _docker_has_images():
    try:
        client = docker.from_env(timeout=30)
        client.ping()
    except (docker.errors.DockerException, OSError):
        return False
    try:
        for image in (POSTGRES_IMAGE, NATS_IMAGE):
            if not client.images.list(image):
                client.images.pull(image)
    except (docker.errors.DockerException, OSError) as error:
        warnings.warn(f"using local servers, since Docker has no images: {error}", stacklevel=1)
        return False
    return True


@contextmanager
def _in_containers(folder, seed):
    from testcontainers.core.container import DockerContainer

    configuration = write_file(folder / "nats.conf", server_trust(seed), 0o644)
    database = (
        DockerContainer(POSTGRES_IMAGE)
        .with_envs(POSTGRES_USER="sandlot", POSTGRES_PASSWORD=folder.name)
        .with_exposed_ports(5432)
    )
    bus = (
        DockerContainer(NATS_IMAGE)
        .with_volume_mapping(str(configuration), "/etc/sandlot.conf")
        .with_command("--config /etc/sandlot.conf --jetstream")
        .with_exposed_ports(4222)
    )

    def address(container, port):
        return f"{container.get_container_host_ip()}:{container.get_exposed_port(port)}"

    with database, bus:
        yield (
            f"postgresql://sandlot:{folder.name}@{address(database, 5432)}/sandlot",
            f"nats://{address(bus, 4222)}",
        )


@contextmanager
def _from_binaries(folder, seed):
    port = free_port()
    programs = [
        postgres.prepare(copy_empty_cluster(folder / "postgres"), folder / "socket"),
        replace(nats_server.prepare(folder / "nats", port, seed), environ=FRUGAL_GO),
    ]
    with ExitStack() as cleanup:
        for program in programs:
            log = cleanup.enter_context(open(folder / f"{program.name}.log", "wb"))
            child = program.start(log)
            cleanup.callback(child.wait, 60)
            cleanup.callback(child.send_signal, program.stop_signal)
        yield postgres.database_url(folder / "socket"), nats_server.url(port)


@retry(stop=stop_after_delay(60), wait=wait_fixed(0.05), reraise=True)
def _wait_until_serving(database_url, nats_url):
    async def greeting():
        host, port = nats_url.removeprefix("nats://").rsplit(":", 1)
        reader, writer = await asyncio.open_connection(host, int(port))
        line = await reader.readline()
        writer.close()
        return line

    assert run_in_thread(greeting()).startswith(b"INFO")
    _execute(database_url, "SELECT 1")


def _execute(url, statement):
    async def execute():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(statement)
        finally:
            await connection.close()

    run_in_thread(execute())
