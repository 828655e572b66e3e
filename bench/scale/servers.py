"""A PostgreSQL and a NATS of their own, and Python programs that use them."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from bench.processes import cpu_s
from sandlot_cli.stack.host.ports import free_port
from sandlot_cli.stack.host.processes import Child, Program
from sandlot_cli.stack.up import nats_server, postgres
from sandlot_cli.stack.up.plan import python_environ
from sandlot_shared.bus import accounts, subjects
from sandlot_shared.runtime import keys


class Servers:
    def __init__(self, folder: Path, cleanup: ExitStack, python: str) -> None:
        folder.mkdir()
        folder.parent.chmod(0o755)
        self._folder, self._python, self._children = folder, python, dict[str, Child]()
        seed, nats_port, port = accounts.new_account_seed(), free_port(), free_port()
        self.database_url = postgres.database_url(folder / "socket")
        self.url = f"http://127.0.0.1:{port}"
        keys.write_key(folder / "key", keys.new_key())
        everything = subjects.Permissions([">"], [">"])
        (folder / "creds").write_text(accounts.issue_credentials(seed, "bench", everything))
        self._environ = python_environ(os.environ) | {
            "SANDLOT_DATABASE_URL": self.database_url,
            "SANDLOT_NATS_URL": nats_server.url(nats_port),
            "SANDLOT_NATS_CREDENTIALS_FILE": str(folder / "creds"),
            "SANDLOT_ENCRYPTION_KEY_FILE": str(folder / "key"),
            "SANDLOT_LISTEN": f"127.0.0.1:{port}",
        }
        self._programs = {
            "postgres": postgres.prepare(folder / "postgres", folder / "socket"),
            "nats": nats_server.prepare(folder / "nats", nats_port, seed),
        }
        for name in self._programs:
            self.start(name, cleanup)

    def add_python(self, name: str, *arguments: str) -> None:
        """Its connections to PostgreSQL carry its name."""
        named = {"SANDLOT_DATABASE_URL": f"{self.database_url}&application_name={name}"}
        argv = [self._python, "-P", *arguments]
        self._programs[name] = Program(name=name, argv=argv, environ=self._environ | named)

    def run_python(self, *arguments: str) -> str:
        argv = [self._python, "-P", *arguments]
        return subprocess.check_output(argv, env=self._environ, text=True)

    def cpu_s(self) -> dict[str, float]:
        """What each program has used, with its children."""
        used = {}
        for name, child in self._children.items():
            if child.poll() is None:
                folder = Path(f"/proc/{child.pid}")
                live = (folder / f"task/{child.pid}/children").read_text().split()
                ticks_of_ended = (folder / "stat").read_text().rpartition(") ")[2].split()[13:15]
                used[name] = sum(cpu_s([child.pid, *map(int, live)]).values())
                used[name] += sum(map(int, ticks_of_ended)) / os.sysconf("SC_CLK_TCK")
        return used

    def start(self, name: str, cleanup: ExitStack) -> None:
        self._spawn(name)
        cleanup.callback(self._stop, name)

    def kill_and_restart(self, name: str) -> None:
        self._children[name].kill()
        self._children[name].wait()
        self._spawn(name)

    def _spawn(self, name: str) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._children[name] = self._programs[name].start(log)

    def _stop(self, name: str) -> None:
        self._children[name].send_signal(self._programs[name].stop_signal)
        self._children[name].wait()
