"""Real stacks, started by `sandlot up`, and a check that each leaves nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections import defaultdict
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, fields
from pathlib import Path

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from sandlot import Client
from sandlot_cli.stack.down import shutdown
from sandlot_cli.stack.state import discovery, logs
from sandlot_cli.stack.state.data_folder import mount_points
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.runtime.settings import ControlSettings, load, variable_name
from sandlot_shared.store import open_store
from sandlot_shared.store.config import tenants
from tests.support import DIRECT, PATIENCE_S, run_in_thread

# Of the developer's own settings, only these may reach a test's stack.
_INHERITED = (
    "SANDLOT_CACHE_DIR",
    "SANDLOT_DEBIAN_MIRROR",
    "SANDLOT_VMM",
    "SANDLOT_FIRECRACKER_DIR",
    "SANDLOT_ACCELERATOR",
)
live_stacks = []
_cgroup_names = defaultdict(set)

eventually = retry(
    retry=retry_if_exception_type((AssertionError, httpx.TransportError)),
    stop=stop_after_delay(PATIENCE_S),
    wait=wait_fixed(0.1),
    reraise=True,
)


@dataclass
class Footprint:
    """What a stack holds on the host. False if that is nothing."""

    processes: dict[int, str]
    mounts: list[Path]
    loop_devices: list[str]
    cgroups: list[Path]
    runtime_files: list[Path]

    @property
    def vmms(self):
        return [line for line in self.processes.values() if "qemu" in line or "firecracker" in line]

    def __bool__(self):
        return any(getattr(self, field.name) for field in fields(self))


def footprint(data_dir):
    """What a stack holds on the host, read from the kernel and not from the stack's records.

    Namespaces, taps and rules have no names: they last only as long as one of these processes.
    """
    data_dir = Path(data_dir).resolve()
    runtime = Runtime(data_dir).path
    cgroups = _cgroups(data_dir)
    members = {int(pid) for cgroup in cgroups for pid in _read(cgroup / "cgroup.procs").split()}
    return Footprint(
        processes={
            int(process.name): _read(process / "cmdline").replace("\0", " ")[:200]
            for process in Path("/proc").glob("[0-9]*")
            if int(process.name) in members or _works_in(process, data_dir)
        },
        mounts=[path for path in mount_points() if data_dir in path.parents],
        loop_devices=[
            path.parts[3]
            for path in Path("/sys/block").glob("loop*/loop/backing_file")
            if _read(path).startswith(f"{data_dir}/")
        ],
        cgroups=cgroups,
        runtime_files=[runtime] if runtime.exists() else [],
    )


@contextmanager
def leaving_nothing(data_dir):
    _cgroups(data_dir.resolve())  # Learns the machines' ids while they are there.
    yield
    left = footprint(data_dir)
    assert not left, f"`sandlot down` left {left}"


def _cgroups(data_dir):
    """A cgroup is tied to its stack only by a machine's id, so every id seen is remembered."""
    ours = _cgroup_names[data_dir]
    ours |= {f"sandlot-{machine.name}" for machine in data_dir.glob("worker/machines/*")}
    return sorted(
        Path(parent, name)
        for parent, names, _ in os.walk("/sys/fs/cgroup")
        for name in names
        if name in ours
    )


def _works_in(process, data_dir):
    if int(process.name) == os.getpid():
        return False
    if f"SANDLOT_DATA_DIR={data_dir}" in _read(process / "environ").split("\0"):
        return True
    with suppress(OSError):
        # As strings: a host has thousands of these, and paths would take ten times as long.
        for name in ("cwd", *(f"fd/{fd}" for fd in os.listdir(process / "fd"))):
            with suppress(OSError):
                if f"{os.readlink(f'{process}/{name}')}/".startswith(f"{data_dir}/"):
                    return True
    return False


def _read(path):
    """Returns an empty string if the file has vanished."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def with_store(settings, work):
    async def run():
        store = await open_store(settings.database_url, settings.region)
        try:
            return await work(store)
        finally:
            await store.close()

    return run_in_thread(run())


class Stack:
    """One stack in a temporary folder. `settings` are variables: `worker_slots=2` and the like."""

    def __init__(self, data_name="data", command=(sys.executable, "-m", "sandlot_cli"), **settings):
        # Closed to other users, as a home folder is.
        self.folder = Path(tempfile.mkdtemp(prefix="sandlot-test-")).resolve()
        self.data_dir = self.folder / data_name
        self.command = list(command)
        self.environ = {
            name: value
            for name, value in os.environ.items()
            if name in _INHERITED or not name.startswith(("SANDLOT_", "SUDO_"))
        }
        # The tests' fleets also run on hosts without KVM.
        self.environ["SANDLOT_ALLOW_EMULATION"] = "true"
        # Otherwise a create's source would depend on the pace of the tests before it.
        self.environ["SANDLOT_AUTO_POOL_SIZE"] = "0"
        self.environ["XDG_CONFIG_HOME"] = str(self.folder / "config")
        self.environ |= {variable_name(name): str(value) for name, value in settings.items()}
        self.url = self.api_key = None
        self.after_down = ExitStack()

    def __enter__(self):
        live_stacks.append(self)
        return self

    def __exit__(self, *_):
        live_stacks.remove(self)
        if self.data_dir.exists() or footprint(self.data_dir):
            # Not through the CLI, whose start would cost more than the work.
            with leaving_nothing(self.data_dir), redirect_stdout(None):
                shutdown.down(self.data_dir.resolve(), purge=True, force=False)
        self.after_down.close()
        shutil.rmtree(self.folder)

    def cli(self, *arguments, check=True, timeout=500, **options):
        """Runs `sandlot`, which finds this stack as a user's would. Output is text by default."""
        defaults = {"env": self.environ, "cwd": self.folder, "text": True}
        result = subprocess.run(
            [*self.command, *map(str, arguments)],
            capture_output=True,
            timeout=timeout,
            **defaults | options,
        )
        assert not check or result.returncode == 0, (
            f"sandlot {arguments} exited with {result.returncode}:\n"
            f"{result.stdout}{result.stderr}\n{self.log_tails()}"
        )
        return result

    def up(self, *arguments, pool=0):
        """After a `down`, the stack comes back at the same address."""
        listen = self.url.removeprefix("http://") if self.url else "127.0.0.1:0"
        place = ["--data-dir", self.data_dir, "--listen", listen, "--pool", pool]
        result = self.cli("up", "--detach", *place, *arguments)
        found = discovery.find(self.data_dir.resolve())
        self.url, self.api_key = found.url, found.api_key
        return result

    def down(self, purge=False, force=False):
        flags = ["--purge"] * purge + ["--force"] * force
        with leaving_nothing(self.data_dir):
            return self.cli("down", "--data-dir", self.data_dir, *flags)

    def client(self):
        return Client(self.url, self.api_key)

    def with_store(self, work):
        return with_store(self.settings, work)

    def new_tenant(self, name):
        """Returns the new tenant's API key."""

        async def issue(store):
            return await tenants.issue_key(store, await tenants.ensure_tenant(store, name))

        return self.with_store(issue).key

    def environ_of(self, name):
        return next(each.environ for each in Runtime(self.data_dir).plan() if each.name == name)

    @property
    def settings(self):
        """The scheduler's settings, whose NATS credentials can publish anything."""
        return load(ControlSettings, self.environ_of("scheduler"))

    def pid(self, name):
        roster = Runtime(self.data_dir).roster()
        return next(
            each.pid for each in (roster.supervisor, *roster.processes) if each.name == name
        )

    def kill(self, name):
        """SIGKILL, then wait until the process is replaced and the stack is ready."""
        old = self.pid(name)
        os.kill(old, signal.SIGKILL)

        @eventually
        def replaced():
            assert self.pid(name) != old, f"{name} was not restarted"

        replaced()
        self.wait_until_ready()

    @eventually
    def wait_until_ready(self):
        answer = httpx.get(f"{self.url}/readyz", **DIRECT)
        assert answer.status_code == 200, answer.text

    def log_tails(self):
        paths = sorted((self.data_dir / "logs").glob("*.log"))
        return "\n".join(f"--- {path}\n{logs.tail(path, 25)}" for path in paths)


def settings_on(servers):
    return {
        "database_url": servers.new_database(),
        "nats_url": servers.nats_url,
        "nats_account_seed_file": servers.account_seed_file,
        "region": f"t{uuid.uuid4().hex[:8]}",
    }
