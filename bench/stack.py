"""A stack with default settings in a folder of its own."""

import copy
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx
import tenacity

from bench.processes import is_runnable, percent_of_a_core
from sandlot import Client
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.runtime.settings import variable_name
from tests.stacks import footprint

_QUIET_S = 0.12
_BUSY_PERCENT = 5


class Stack:
    def __init__(
        self, folder: Path, settings: Mapping[str, object], python: str = sys.executable
    ) -> None:
        self.python = python
        self.data_dir = folder / "data"
        self.environ = os.environ | {"XDG_CONFIG_HOME": str(folder / "config")}
        self.environ |= {variable_name(name): str(value) for name, value in settings.items()}
        self.environ.pop("SUDO_UID", None)

    def cli(self, *arguments: str, stdin: str | None = None) -> str:
        argv = [self.python, "-P", "-m", "sandlot_cli", *arguments, "--data-dir", self.data_dir]
        return subprocess.check_output(argv, env=self.environ, text=True, input=stdin)

    def up(self) -> None:
        self.cli("up", "--detach", "--listen", "127.0.0.1:0")

    def connect(self) -> None:
        self.variables = json.loads(self.cli("env", "--json"))
        url, key = self.variables["SANDLOT_URL"], self.variables["SANDLOT_API_KEY"]
        self.url, self.api_key, self.client = url, key, Client(url, key)
        headers = {"Authorization": f"Bearer {key}"}
        self._http = httpx.Client(base_url=url, headers=headers, trust_env=False)

    @contextmanager
    def second_scheduler(self) -> Iterator[None]:
        (program,) = (each for each in Runtime(self.data_dir).plan() if each.name == "scheduler")
        log_file = self.data_dir / "logs" / "second-scheduler.log"
        with log_file.open("wb") as log, program.start(log) as process:
            try:
                yield
                assert process.poll() is None, f"the second scheduler ended: {log_file.read_text()}"
            finally:
                process.terminate()

    @contextmanager
    def second_worker(self) -> Iterator[None]:
        """It joins on this host. The stack must have a bucket."""
        inviter, joined = copy.copy(self), copy.copy(self)
        seed = DataFolder(self.data_dir).account_seed
        inviter.environ = self.environ | {"SANDLOT_NATS_ACCOUNT_SEED_FILE": str(seed)}
        invitation = inviter.cli("admin", "invite", "second")
        joined.data_dir = self.data_dir.with_name("second-worker")
        # As `sandlot up` does for a stack on loopback, whose guests run only the benchmark's code.
        joined.environ = self.environ | {"SANDLOT_ALLOW_EMULATION": "true"}
        try:
            joined.cli("join", "-", "--listen", "127.0.0.1:0", stdin=invitation)
            yield
        finally:
            joined.cli("down", "--purge")

    def evict_tenants_layers(self) -> None:
        """The next wake fetches its layer. The public base stays, as it does on any worker."""
        layers = list(self.data_dir.glob("worker/volume/shelf/ly*"))
        assert layers, "the suspend left no layer in the cache"
        for folder in layers:
            shutil.rmtree(folder, ignore_errors=True)

    def pid(self, name: str) -> int:
        processes = json.loads(self.cli("status", "--json"))["processes"]
        return next(int(each["pid"]) for each in processes if each["name"] == name)

    def all_pids(self) -> set[int]:
        """The servers, the services, their children and the VMMs."""
        return set(footprint(self.data_dir).processes)

    def vmm_pids(self) -> set[int]:
        return set(map(_vmm_pid, self.data_dir.glob("worker/machines/*")))

    def vmm_pid(self, sandbox_id: str) -> int:
        machines = self.data_dir.glob("worker/machines/*")
        (machine,) = (each for each in machines if (each / "sandbox").resolve().name == sandbox_id)
        return _vmm_pid(machine)

    def worker(self) -> dict[str, object]:
        (worker,) = self._http.get("/v1/workers").json()["items"]
        return dict(worker)

    @tenacity.retry(
        wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(120), reraise=True
    )
    def wait_for_pool(self, template_clones: int = 0) -> None:
        """Until the pools are full and their clones are idle.

        It counts the clones in the worker's folder, since a heartbeat can be two seconds old.
        """
        machines = (self.data_dir / "worker" / "machines").iterdir()
        clones = [each for each in machines if not (each / "sandbox").is_symlink()]
        worker = self.worker()
        assert len(clones) - template_clones == worker["pool_ready"] == worker["pool_target"]
        pids = [_vmm_pid(each) for each in clones]
        assert sum(percent_of_a_core(pids, _QUIET_S).values()) < _BUSY_PERCENT
        # A clone at background priority that gets no CPU looks idle too.
        assert not any(map(is_runnable, pids))


def _vmm_pid(machine: Path) -> int:
    return int(json.loads((machine / "process.json").read_text())["pid"])


@contextmanager
def running_stack(
    folder: Path, settings: Mapping[str, object], python: str, variables: Mapping[str, str]
) -> Iterator[Stack]:
    folder.mkdir()
    stack = Stack(folder, settings, python)
    stack.environ |= variables
    try:
        stack.up()
        stack.connect()
        yield stack
    finally:
        stack.cli("down", "--purge")
