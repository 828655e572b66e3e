"""A backup's folder. Its list of checksums is written last, so only a whole backup has one."""

import hashlib
import re
import shutil
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.files import write_file
from sandlot_shared.runtime.files import sync_path
from sandlot_shared.store.state.backups import Layers

FORMAT_VERSION = 1
_LOST_AND_FOUND = "lost+found"
# As `sha256sum` writes it. No part of a path starts with a dot, so none leaves the folder.
_CHECKSUM_LINE = re.compile(r"([0-9a-f]{64})  (\w[\w.-]*(?:/\w[\w.-]*)*)", re.ASCII)


class _Versioned(Struct):
    version: int


class Description(_Versioned, kw_only=True):
    id: str
    region: str
    database_id: str
    taken_at: datetime
    key_check: bytes
    """Derived from the region's key, to recognize it."""
    store: str
    has_layers: bool
    has_key: bool
    layers: Layers
    """Those that were whole in the store. The database may name others, which were not."""
    files: int
    """How many the list of checksums has, with this one."""


class BackupFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.dump = path / "database.dump"
        self.store = path / "store"
        self.key = path / "encryption.key"
        self._description = path / "backup.json"
        self._checksums = path / "SHA256SUMS"

    def create(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or self._entries()):
            raise CliError(f"{self.path} is not a new or an empty folder")
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)
        # Of two backups that start in one folder at once, only one gets past this.
        self.dump.touch(0o600, exist_ok=False)

    def discard(self) -> None:
        for path in (self._checksums, self._description, self.key, self.dump):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.store, ignore_errors=True)

    def seal(self, description: Description) -> int:
        """Makes the backup durable, and then whole. Returns its size in bytes."""
        paths = sorted([*self._entries(), *self.store.rglob("*")])
        files = [path for path in paths if path.is_file()]
        description = msgspec.structs.replace(description, files=len(files) + 1)
        files.append(write_file(self._description, msgspec.json.encode(description)))
        for path in (*paths, self.path):
            sync_path(path)
        lines = (f"{_checksum(path)}  {path.relative_to(self.path)}\n" for path in files)
        write_file(self._checksums, "".join(lines))
        for path in (self.path, self.path.parent):
            sync_path(path)
        return sum(path.stat().st_size for path in files)

    def verify(self) -> Description:
        """Reads every file. Raises, with the cause, unless the backup is whole and undamaged."""
        if not self._checksums.is_file():
            if self.dump.exists():
                raise CliError(
                    f"{self.path} has no {self._checksums.name}, so this backup is still running, "
                    "was interrupted, or was not copied whole"
                )
            raise CliError(f"{self.path} is not a backup")
        lines = self._checksums.read_text(errors="replace").splitlines()
        listed = set()
        for number, line in enumerate(lines, 1):
            if not (parts := _CHECKSUM_LINE.fullmatch(line)):
                raise self._damaged(f"line {number} of {self._checksums.name} cannot be read")
            if not (path := self.path / parts[2]).is_file():
                raise self._damaged(f"{parts[2]} is missing")
            if _checksum(path) != parts[1]:
                raise self._damaged(f"{parts[2]} does not match its checksum")
            listed.add(path)
        if self._description not in listed or len(listed) != (found := self.describe()).files:
            raise self._damaged(f"{self._checksums.name} lacks some of its lines")
        return found

    def describe(self) -> Description:
        try:
            text = self._description.read_bytes()
            if (version := msgspec.json.decode(text, type=_Versioned).version) > FORMAT_VERSION:
                raise CliError(
                    f"{self.path} was written by a newer Sandlot (format {version}; this one "
                    f"reads {FORMAT_VERSION})"
                )
            return msgspec.json.decode(text, type=Description)
        except msgspec.DecodeError as error:
            raise self._damaged(f"{self._description.name}: {error}") from None

    def _damaged(self, cause: str) -> CliError:
        return CliError(f"the backup in {self.path} is damaged: {cause}")

    def _entries(self) -> list[Path]:
        return [each for each in self.path.iterdir() if each.name != _LOST_AND_FOUND]


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
