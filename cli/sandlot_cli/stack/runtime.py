"""What a running stack keeps under /run, where paths are short and every user can arrive."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from sandlot_cli.stack.files import make_folder, write_file
from sandlot_cli.stack.processes import Process, Program

T = TypeVar("T")

# So many early deaths of one program, and nobody waits for it any longer.
CRASH_LOOP_DEATHS = 4


class Roster(Struct):
    """Written by the supervisor. Each program's latest process, in the order of starting."""

    supervisor: Process
    processes: list[Process]
    early_deaths: dict[str, int]


class Summary(Struct):
    """Written by `up` once the stack is ready."""

    url: str
    vmm: str
    accelerator: str
    choice_reason: str = ""


class Runtime:
    def __init__(self, data_dir: Path) -> None:
        # Stacks with different data folders share no name.
        digest = hashlib.sha256(os.fsencode(data_dir)).hexdigest()[:12]
        self.path = Path(f"/run/sandlot-stack-{digest}")
        self.socket_dir = self.path / "postgres"
        self.connection_file = self.path / "connection.json"

    def create(self) -> None:
        make_folder(self.path, 0o755)

    def remove(self) -> None:
        if self.path.exists():
            shutil.rmtree(self.path)

    def is_running(self) -> bool:
        roster = self.roster()
        return roster is not None and roster.supervisor.is_alive()

    def plan(self) -> list[Program]:
        return self._read("plan", list[Program]) or []

    def write_plan(self, programs: list[Program]) -> None:
        # The environments may hold an outside database's password.
        self._write("plan", programs, 0o600)

    def roster(self) -> Roster | None:
        return self._read("roster", Roster)

    def write_roster(self, roster: Roster) -> None:
        self._write("roster", roster, 0o644)

    def summary(self) -> Summary | None:
        return self._read("summary", Summary)

    def write_summary(self, summary: Summary) -> None:
        self._write("summary", summary, 0o644)

    def hold(self, name: str, holder: Process) -> None:
        """Keeps the supervisor from starting this program, for no longer than the holder lives."""
        self._write(f"hold-{name}", holder, 0o644)

    def release(self, name: str) -> None:
        (self.path / f"hold-{name}.json").unlink(missing_ok=True)

    def is_held(self, name: str) -> bool:
        holder = self._read(f"hold-{name}", Process)
        return holder is not None and holder.is_alive()

    def published_files(self) -> list[str]:
        return self._read("published", list[str]) or []

    def write_published_files(self, paths: list[str]) -> None:
        self._write("published", paths, 0o600)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode((self.path / f"{name}.json").read_bytes(), type=kind)
        except FileNotFoundError:
            return None

    def _write(self, name: str, value: object, mode: int) -> None:
        write_file(self.path / f"{name}.json", msgspec.json.encode(value), mode)
