"""A running stack's files under /run, where socket paths are short and every user has access."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from sandlot_cli.stack.host.files import make_folder, write_file
from sandlot_cli.stack.host.processes import Process, Program

T = TypeVar("T")

# After this many early exits of one program, the commands stop waiting for it.
CRASH_LOOP_DEATHS = 4


class Roster(Struct):
    """The supervisor's list of each program's latest process, in the order of starting."""

    supervisor: Process
    processes: list[Process]
    early_deaths: dict[str, int]


class Summary(Struct):
    """Written by `up` once the stack is ready."""

    url: str
    vmm: str
    accelerator: str
    choice_reason: str = ""
    direct_url: str = ""
    """The api's own address, where `url` has a name from its certificate."""

    @property
    def own_url(self) -> str:
        return self.direct_url or self.url


class TlsFiles(Struct, frozen=True):
    """The operator's files for the api, which the supervisor watches."""

    certificate: str | None
    key: str | None
    authority: str | None


class Runtime:
    def __init__(self, data_dir: Path) -> None:
        # The name derives from the data folder, so several stacks can run on one host.
        digest = hashlib.sha256(os.fsencode(data_dir)).hexdigest()[:12]
        self.path = Path(f"/run/sandlot-stack-{digest}")
        self.socket_dir = self.path / "postgres"
        self.connection_file = self.path / "connection.json"
        self.ca_file = self.path / "ca.pem"
        self.api_certificate = self.path / "api-tls.pem"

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

    def tls_files(self) -> TlsFiles | None:
        return self._read("tls", TlsFiles)

    def write_tls_files(self, files: TlsFiles) -> None:
        self._write("tls", files, 0o600)

    def hold(self, name: str, holder: Process) -> None:
        """Keeps the supervisor from starting this program until `release`, or the holder's exit."""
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
