"""The folder that holds all that a stack keeps between runs."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from sandlot_cli.errors import CliError
from sandlot_cli.stack.files import make_folder, write_file

FORMAT_VERSION = 1
_MARKER = "sandlot-data.json"
# What a filesystem of its own holds when it is new.
_NOT_OURS_BUT_HARMLESS = "lost+found"


class _Versioned(msgspec.Struct):
    version: int


class Marker(_Versioned):
    worker_id: str
    joined: bool = False
    """A fleet has welcomed its worker, so its sandboxes are in a database elsewhere."""


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.postgres = path / "postgres"
        self.nats = path / "nats"
        self.logs = path / "logs"
        self.snapshots = path / "snapshots"
        self.other_regions = path / "regions"
        self.secrets = path / "secrets"
        self.encryption_key = self.secrets / "encryption.key"
        self.account_seed = self.secrets / "nats-account.seed"
        self.api_key = self.secrets / "api.key"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def marker(self) -> Marker | None:
        """None unless the folder is ours. Refuses a folder that this release cannot read."""
        path = self.path / _MARKER
        try:
            text = path.read_bytes()
            if (version := msgspec.json.decode(text, type=_Versioned).version) > FORMAT_VERSION:
                raise CliError(
                    f"{self.path} was written by a newer Sandlot (format {version}; this one "
                    f"reads {FORMAT_VERSION}). Upgrade, or choose another --data-dir"
                )
            return msgspec.json.decode(text, type=Marker)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except msgspec.DecodeError as error:
            raise CliError(f"{path} is damaged: {error}") from None

    def is_foreign(self) -> bool:
        if self.marker() or not self.path.exists():
            return False
        return not self.path.is_dir() or bool(self._entries())

    def check_usable(self) -> None:
        if self.is_foreign():
            raise CliError(
                f"{self.path} is neither an empty folder nor a Sandlot data folder; "
                "choose another --data-dir"
            )

    def claim(self, worker_id: str | None = None) -> Marker:
        self.check_usable()
        marker = self.marker()
        if marker is None:
            marker = Marker(FORMAT_VERSION, worker_id or f"local-{secrets.token_hex(4)}")
            self._write(marker)
        make_folder(self.logs)
        make_folder(self.secrets)
        # An operator may have mounted a disk there.
        self.snapshots.mkdir(0o700, exist_ok=True)
        return marker

    def note_joined(self) -> None:
        if not (marker := self.claim()).joined:
            self._write(msgspec.structs.replace(marker, joined=True))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One `up` or `down` at a time. The folder must exist."""
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def purge(self) -> None:
        if mounts := [path for path in mount_points() if self.path in path.parents]:
            raise CliError(f"not deleting {self.path}: {mounts[0]} is still mounted")
        # The marker goes last, so that an interrupted purge can be run again.
        for entry in sorted(self._entries(), key=lambda entry: entry.name == _MARKER):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if self.path not in mount_points() and not any(self.path.iterdir()):
            self.path.rmdir()

    def _write(self, marker: Marker) -> None:
        write_file(self.path / _MARKER, msgspec.json.encode(marker), 0o644)

    def _entries(self) -> list[Path]:
        return [entry for entry in self.path.iterdir() if entry.name != _NOT_OURS_BUT_HARMLESS]


def mount_points() -> list[Path]:
    """The kernel writes a space or a backslash in a path as three octal digits."""
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [
        Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path)))
        for path in escaped
    ]
