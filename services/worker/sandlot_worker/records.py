"""What the worker remembers across its restarts: its database, and each sandbox's last order."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import structlog

from sandlot_shared.files import sync_path
from sandlot_shared.messages import Order, Report
from sandlot_shared.settings import SettingsError

log = structlog.get_logger()

_VERSION = 1
# Far longer than the bus keeps an order, so none arrives for a sandbox that is forgotten.
_REMEMBER_GONE_S = 24 * 3600


class _Versioned(msgspec.Struct, kw_only=True):
    version: int = _VERSION


class _Identity(_Versioned):
    database_id: str


class Record(_Versioned):
    order: Order
    report: Report | None = None
    active_at: float | None = None


class Records:
    """A record moves to `gone/` at the end, where it is read only if another order comes."""

    def __init__(self, data_dir: str) -> None:
        self._identity = Path(data_dir, "worker", "identity.json")
        self._held = Path(data_dir, "worker", "records")
        self._gone = self._held / "gone"
        self._held.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._gone.mkdir(exist_ok=True)

    def database_id(self) -> str | None:
        if not self._identity.exists():
            return None
        return msgspec.json.decode(_content(self._identity), type=_Identity).database_id

    def remember_database(self, database_id: str) -> None:
        _write(self._identity, _Identity(database_id), sync=True)

    def held(self) -> Iterator[Record]:
        for path in self._held.glob("*.json"):
            if record := _read(path):
                yield record

    def gone(self, sandbox_id: str) -> Record | None:
        return _read(self._gone / f"{sandbox_id}.json")

    def save(self, record: Record, *, sync: bool = False) -> None:
        _write(self._held / f"{record.order.sandbox_id}.json", record, sync)

    def retire(self, sandbox_id: str) -> None:
        name = f"{sandbox_id}.json"
        (self._held / name).replace(self._gone / name)

    def forget_old(self) -> None:
        for path in self._gone.iterdir():
            if path.stat().st_mtime < time.time() - _REMEMBER_GONE_S:
                path.unlink()


def _write(path: Path, value: _Versioned, sync: bool = False) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(value))
        if sync:
            file.flush()
            os.fsync(file.fileno())
    draft.replace(path)
    if sync:
        sync_path(path.parent)


def _content(path: Path) -> bytes:
    content = path.read_bytes()
    if msgspec.json.decode(content, type=_Versioned).version > _VERSION:
        raise SettingsError(f"a newer Sandlot wrote {path}")
    return content


def _read(path: Path) -> Record | None:
    try:
        return msgspec.json.decode(_content(path), type=Record)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        log.warning("passed over a record that a crash cut short", path=str(path))
        return None
