"""What the worker keeps on disk across restarts: its database's id, and a record per sandbox."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog

from sandlot_shared.protocol.messages import Order, Phase, Report
from sandlot_shared.runtime.files import sync_path
from sandlot_shared.runtime.settings import SettingsError

log = structlog.get_logger()

_VERSION = 1
# Far longer than the bus keeps an order, so no order can arrive for a sandbox that was forgotten.
_REMEMBER_GONE_S = 24 * 3600
_REWRITE_BEYOND_BYTES = 16 * 1024


class _Versioned(msgspec.Struct, kw_only=True):
    version: int = _VERSION


T = TypeVar("T", bound=_Versioned)


class _Identity(_Versioned):
    database_id: str


class SandboxRecord(_Versioned):
    """A sandbox's highest order, its last report, and when it was last active."""

    order: Order
    report: Report | None = None
    active_at: float | None = None
    is_flushed: bool = False
    """Its guest has written out its volumes' files for a pause, and has not been resumed since."""


class RecordStore:
    """Keeps one file per sandbox. Each save appends a line, and the last whole line counts.

    When the sandbox is gone, its file moves to `gone/`, where it is read only if a late order
    arrives.
    """

    def __init__(self, data_dir: str) -> None:
        self._identity = Path(data_dir, "worker", "identity.json")
        self._held = Path(data_dir, "worker", "records")
        self._gone = self._held / "gone"
        self._held.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._gone.mkdir(exist_ok=True)

    def database_id(self) -> str | None:
        if not self._identity.exists():
            return None
        return _decode(self._identity.read_bytes(), _Identity, self._identity).database_id

    def remember_database(self, database_id: str) -> None:
        _write(self._identity, _Identity(database_id), sync=True)

    def held(self) -> Iterator[SandboxRecord]:
        for path in self._held.glob("*.json"):
            if record := _read(path):
                yield record

    def gone(self, sandbox_id: str) -> SandboxRecord | None:
        return _read(self._gone / f"{sandbox_id}.json")

    def save(self, record: SandboxRecord, *, sync: bool = False) -> None:
        path = self._held / f"{record.order.sandbox_id}.json"
        # For a delete, replace the whole file, because earlier lines hold the sandbox's encrypted
        # variables.
        if record.order.goal == Phase.GONE:
            _write_or_overwrite(path, record)
        elif sync or not _append(path, record):
            _write(path, record, sync)

    def retire(self, sandbox_id: str) -> None:
        name = f"{sandbox_id}.json"
        (self._held / name).replace(self._gone / name)

    def forget_old(self) -> None:
        for path in self._gone.iterdir():
            if path.stat().st_mtime < time.time() - _REMEMBER_GONE_S:
                path.unlink()


def _append(path: Path, record: SandboxRecord) -> bool:
    """Returns False, and writes nothing, if the file has grown too long.

    Appending is faster than replacing, for which ext4 first writes the new file to disk.
    """
    with open(path, "ab") as file:
        if file.tell() > _REWRITE_BEYOND_BYTES:
            return False
        # Start with a newline too. A full disk may have cut the previous line short, or a power cut
        # may have left zeros after it.
        file.write(b"\n%b\n" % msgspec.json.encode(record))
    return True


def _write(path: Path, value: _Versioned, sync: bool = False) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(b"%b\n" % msgspec.json.encode(value))
        if sync:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)
    if sync:
        sync_path(path.parent)


def _write_or_overwrite(path: Path, record: SandboxRecord) -> None:
    try:
        _write(path, record)
    except OSError:
        # The disk may be full. Overwriting needs no new block, except on btrfs, but a crash can
        # leave the earlier lines in place.
        with path.open("r+b") as file:
            file.write(b"%b\n" % msgspec.json.encode(record))
            file.truncate()


def _decode(text: bytes, kind: type[T], path: Path) -> T:
    if msgspec.json.decode(text, type=_Versioned).version > _VERSION:
        raise SettingsError(f"a newer Sandlot wrote {path}")
    return msgspec.json.decode(text, type=kind)


def _read(path: Path) -> SandboxRecord | None:
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:
        return None
    for line in reversed(lines):
        with suppress(msgspec.DecodeError):
            return _decode(line, SandboxRecord, path)
    log.warning("ignored a record that a crash cut short", path=str(path))
    return None
