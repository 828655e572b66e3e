"""The folder that holds all that a stack keeps between runs."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.files import make_folder, write_file
from sandlot_shared.runtime.files import restrict

FORMAT_VERSION = 1
_MARKER = "sandlot-data.json"
# A newly made file system holds this, and still counts as empty.
_LOST_AND_FOUND = "lost+found"


class _Versioned(msgspec.Struct):
    version: int


class Marker(_Versioned):
    """The file that marks a data folder as Sandlot's."""

    worker_id: str
    joined: bool = False
    """The worker has joined a fleet, so its sandboxes are recorded in a database elsewhere."""
    has_stored: bool = False
    """An object store has been used, so an empty `snapshots` folder means that it went missing."""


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
        self.operator_key = self.secrets / "operator.key"
        self.worker_identity = path / "worker" / "identity.json"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def marker(self) -> Marker | None:
        """The marker, or None if this is no data folder. Fails if this release cannot read it."""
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
        return not self.path.is_dir() or bool(_entries(self.path))

    def check_usable(self) -> None:
        if self.is_foreign():
            raise CliError(
                f"{self.path} is neither an empty folder nor a Sandlot data folder; "
                "choose another --data-dir"
            )

    def claim(self, worker_id: str | None = None) -> Marker:
        self.check_usable()
        restrict(self.path, 0o711)
        marker = self.marker()
        if marker is None:
            marker = Marker(FORMAT_VERSION, worker_id or f"local-{secrets.token_hex(4)}")
            self._write(marker)
        make_folder(self.logs)
        make_folder(self.secrets)
        # An operator may have mounted a disk there.
        self.snapshots.mkdir(0o700, exist_ok=True)
        restrict(self.snapshots, 0o700)
        return marker

    def note_joined(self) -> None:
        if not (marker := self.claim()).joined:
            self._write(msgspec.structs.replace(marker, joined=True))

    def note_store(self, is_elsewhere: bool = False) -> None:
        marker = self.marker()
        if marker and not marker.has_stored and (is_elsewhere or self.holds_snapshots()):
            # A full disk must not keep the stack from starting or stopping.
            with suppress(OSError):
                self._write(msgspec.structs.replace(marker, has_stored=True))

    def holds_snapshots(self) -> bool:
        return self.snapshots.is_dir() and bool(_entries(self.snapshots))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one `up` or `down` run at a time. The folder must exist."""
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
        for entry in sorted(_entries(self.path), key=lambda entry: entry.name == _MARKER):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if self.path not in mount_points() and not any(self.path.iterdir()):
            self.path.rmdir()

    def _write(self, marker: Marker) -> None:
        write_file(self.path / _MARKER, msgspec.json.encode(marker), 0o644)


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.name != _LOST_AND_FOUND]


def mount_points() -> list[Path]:
    """All mount points, with the kernel's octal escapes for spaces and backslashes decoded."""
    escaped = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [
        Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), path)))
        for path in escaped
    ]
