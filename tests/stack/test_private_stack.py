"""One stack on its own PostgreSQL and NATS, through its whole life."""

import asyncio
import json
import os
import signal
import sysconfig
import venv
from pathlib import Path

import asyncpg
import nats
import pytest

from sandlot import Sandbox, SandlotError
from sandlot_cli.stack.host.processes import API_USER
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.bus.subjects import Subjects, worker_name
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack, eventually, footprint, settings_on

NAMES = ["postgres", "nats", "scheduler", "worker", "snapshotter", "api"]
# Longer than any Unix socket's path may be, with characters that need quoting.
AWKWARD_NAME = "it's a long name, " * 7 + "data"


@pytest.fixture(scope="module")
def private():
    with Stack(data_name=AWKWARD_NAME) as stack:
        stack.environ["AWS_SECRET_ACCESS_KEY"] = "unused"
        stack.up(pool=1)
        yield stack


@pytest.fixture(scope="module")
def client(private):
    with private.client() as client:
        yield client


@pytest.fixture(scope="module")
def box(client):
    """A sandbox with a file and a process that every restart must spare."""
    box = Sandbox.create(client=client)
    box.run("echo kept > note; sleep 9999 >/dev/null 2>&1 & echo $! > pid", check=True)
    return box


@eventually
def assert_survived(box):
    try:
        output = box.run("cat note /proc/$(cat pid)/comm").stdout
    except SandlotError as error:
        raise AssertionError(error) from error
    assert output == "kept\nsleep\n"


def test_status_names_every_process(private):
    status = json.loads(private.cli("status", "--json").stdout)
    assert status["vmm"] in ("firecracker", "qemu") and status["url"] == private.url
    assert status["accelerator"] in ("kvm", "tcg")
    assert [process["name"] for process in status["processes"]] == NAMES
    assert {each["pid"] for each in status["processes"]} < set(
        footprint(private.data_dir).processes
    )


def test_the_first_guest_was_booted_ahead_of_the_worker(private):
    logs = (private.data_dir / "logs").glob("*.log")
    builders = [each.stem for each in logs if "built a base snapshot" in each.read_text()]
    assert builders == ["supervisor"]


def test_the_first_create_after_up_is_warm(client):
    with Sandbox.create(client=client) as box:
        assert box.source == "warm_pool"


def test_a_second_up_changes_nothing(private):
    before = [private.pid(name) for name in NAMES]
    assert "already running" in private.up().stdout
    assert [private.pid(name) for name in NAMES] == before


def test_each_process_has_only_what_it_needs(private):
    for name in ("postgres", "nats"):
        assert Path(f"/proc/{private.pid(name)}").stat().st_uid != 0
    worker = Path(f"/proc/{private.pid('worker')}/environ").read_text()
    assert "SANDLOT_WORKER_KEY_FILE" in worker
    assert "DATABASE_URL" not in worker
    assert "ENCRYPTION_KEY" not in worker
    environs = {name: Path(f"/proc/{private.pid(name)}/environ").read_text() for name in NAMES}
    assert [name for name in NAMES if "AWS_SECRET" in environs[name]] == ["snapshotter"]
    assert "DATABASE_URL" not in environs["snapshotter"]
    assert "ENCRYPTION_KEY" not in environs["snapshotter"]
    assert (private.folder / "config/sandlot/local.json").stat().st_mode & 0o777 == 0o600


async def test_postgres_is_durable_and_has_no_tcp_port(private):
    connection = await asyncpg.connect(private.settings.database_url)
    names = ["fsync", "synchronous_commit", "listen_addresses", "is_superuser"]
    values = [await connection.fetchval("SELECT current_setting($1)", name) for name in names]
    await connection.close()
    assert values == ["on", "on", "", "off"]


async def test_a_worker_is_refused_on_the_subjects_of_others(private):
    environ, subjects, errors = private.environ_of("worker"), Subjects("local"), asyncio.Queue()
    bus = await nats.connect(
        environ["SANDLOT_NATS_URL"],
        user_credentials=environ["SANDLOT_NATS_CREDENTIALS_FILE"],
        error_cb=errors.put,
    )
    attempts = [
        (bus.publish, subjects.reports("other")),
        (bus.publish, subjects.orders(environ["SANDLOT_WORKER_ID"])),
        (bus.publish, f"$JS.API.CONSUMER.MSG.NEXT.{subjects.order_stream}.worker-other"),
        (bus.subscribe, subjects.orders("other")),
        (bus.subscribe, f"{subjects.inbox(worker_name('other'))}.>"),
    ]
    for attempt, subject in attempts:
        await attempt(subject)
        refusal = str(await asyncio.wait_for(errors.get(), 30)).lower()
        assert "permissions violation" in refusal
        assert subject.lower() in refusal
    await bus.close()


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_process_comes_back_and_sandboxes_survive(private, box, name):
    private.kill(name)
    assert_survived(box)
    box.pause()
    box.wake()


def test_up_takes_over_from_a_killed_supervisor(private, box):
    orphans = {private.pid(name) for name in NAMES}
    kill_supervisor(private)
    assert "lost its supervisor" in private.cli("status", check=False).stderr
    private.up()
    assert not orphans & set(footprint(private.data_dir).processes)
    assert_survived(box)


@pytest.fixture
def closed_python(tmp_path):
    """One that has our packages, in a folder that the services' users cannot enter."""
    tmp_path.chmod(0o700)
    venv.create(tmp_path, symlinks=True)
    (site_packages,) = tmp_path.glob("lib/*/site-packages")
    borrowing = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (site_packages / "borrowed.pth").write_text(borrowing)
    return tmp_path / "bin/python"


def test_another_stack_runs_beside_it_from_a_closed_folder(private, box, servers, closed_python):
    with Stack(command=[closed_python, "-m", "sandlot_cli"], **settings_on(servers)) as stack:
        use_prebuilt_data(stack)
        stack.up()
        assert Path(f"/proc/{stack.pid('api')}").stat().st_uid == API_USER.uid
        with stack.client() as other, Sandbox.create(client=other) as neighbour:
            assert neighbour.run("echo beside").stdout == "beside\n"
            assert box.id not in [each.id for each in other.sandboxes()]
    assert_survived(box)


def test_down_leaves_nothing_and_up_brings_everything_back(private, client, box):
    held = footprint(private.data_dir)
    assert held.cgroups and held.vmms
    key = private.api_key
    kill_supervisor(private)
    private.down()
    assert not (private.folder / "config/sandlot/local.json").exists()

    private.up()
    assert private.api_key == key
    assert "sandbox.paused" in [event.type for event in client.events(sandbox_id=box.id)]
    assert_survived(box)
    assert private.cli("run", "--", "echo", "again").stdout == "again\n"

    private.down(purge=True)
    assert not private.data_dir.exists()
    assert "No stack runs" in private.down(purge=True).stdout


def kill_supervisor(stack):
    os.kill(stack.pid("supervisor"), signal.SIGKILL)

    @eventually
    def gone():
        assert not Runtime(stack.data_dir).is_running()

    gone()
