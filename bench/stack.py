"""A stack with default settings in a folder of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx
import tenacity

from sandlot import Client
from sandlot_shared.settings import variable_name


class Stack:
    def __init__(self, folder: Path, settings: Mapping[str, object]) -> None:
        self.data_dir = folder / "data"
        self._environ = os.environ | {"XDG_CONFIG_HOME": str(folder / "config")}
        self._environ |= {variable_name(name): str(value) for name, value in settings.items()}
        self._environ.pop("SUDO_UID", None)

    def cli(self, *arguments: str) -> str:
        argv = [sys.executable, "-m", "sandlot_cli", *arguments, "--data-dir", str(self.data_dir)]
        return subprocess.check_output(argv, env=self._environ, text=True)

    def connect(self) -> None:
        variables = json.loads(self.cli("env", "--json"))
        url, key = variables["SANDLOT_URL"], variables["SANDLOT_API_KEY"]
        self.url, self.api_key, self.client = url, key, Client(url, key)
        headers = {"Authorization": f"Bearer {key}"}
        self._http = httpx.Client(base_url=url, headers=headers, trust_env=False)

    def pid(self, name: str) -> int:
        processes = json.loads(self.cli("status", "--json"))["processes"]
        return next(int(each["pid"]) for each in processes if each["name"] == name)

    def vmm_pid(self, sandbox_id: str) -> int:
        machines = self.data_dir.glob("worker/machines/*")
        (machine,) = (each for each in machines if (each / "sandbox").resolve().name == sandbox_id)
        return int(json.loads((machine / "process.json").read_text())["pid"])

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
        assert not any(_is_busy(each) for each in clones)


def _is_busy(machine: Path) -> bool:
    pid = json.loads((machine / "process.json").read_text())["pid"]
    before = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    time.sleep(0.03)
    return before != Path(f"/proc/{pid}/stat").read_text().split()[13:15]


@contextmanager
def running_stack(folder: Path, settings: Mapping[str, object]) -> Iterator[Stack]:
    stack = Stack(folder, settings)
    try:
        stack.cli("up", "--detach", "--listen", "127.0.0.1:0")
        stack.connect()
        yield stack
    finally:
        stack.cli("down", "--purge")
