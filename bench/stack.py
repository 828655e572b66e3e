"""A stack with default settings in a folder of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx
import tenacity

from bench.processes import percent_of_a_core
from sandlot import Client
from sandlot_shared.settings import variable_name
from tests.stacks import footprint

_QUIET_S = 0.12
_BUSY_PERCENT = 5


class Stack:
    def __init__(self, folder: Path, settings: Mapping[str, object]) -> None:
        self.data_dir = folder / "data"
        self.environ = os.environ | {"XDG_CONFIG_HOME": str(folder / "config")}
        self.environ |= {variable_name(name): str(value) for name, value in settings.items()}
        self.environ.pop("SUDO_UID", None)

    def cli(self, *arguments: str) -> str:
        argv = [sys.executable, "-m", "sandlot_cli", *arguments, "--data-dir", str(self.data_dir)]
        return subprocess.check_output(argv, env=self.environ, text=True)

    def up(self) -> None:
        self.cli("up", "--detach", "--listen", "127.0.0.1:0")

    def connect(self) -> None:
        variables = json.loads(self.cli("env", "--json"))
        url, key = variables["SANDLOT_URL"], variables["SANDLOT_API_KEY"]
        self.url, self.api_key, self.client = url, key, Client(url, key)
        headers = {"Authorization": f"Bearer {key}"}
        self._http = httpx.Client(base_url=url, headers=headers, trust_env=False)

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

    @tenacity.retry(wait=tenacity.wait_fixed(0.1), stop=tenacity.stop_after_delay(120))
    def wait_for_pool(self) -> None:
        """The worker's own folder, since a heartbeat can be two seconds old."""
        machines = (self.data_dir / "worker" / "machines").iterdir()
        clones = [each for each in machines if not (each / "sandbox").is_symlink()]
        worker = self.worker()
        assert len(clones) == worker["pool_ready"] == worker["pool_target"]
        assert sum(percent_of_a_core(map(_vmm_pid, clones), _QUIET_S).values()) < _BUSY_PERCENT


def _vmm_pid(machine: Path) -> int:
    return int(json.loads((machine / "process.json").read_text())["pid"])


@contextmanager
def running_stack(folder: Path, settings: Mapping[str, object]) -> Iterator[Stack]:
    folder.mkdir(exist_ok=True)
    stack = Stack(folder, settings)
    try:
        stack.up()
        stack.connect()
        yield stack
    finally:
        stack.cli("down", "--purge")
