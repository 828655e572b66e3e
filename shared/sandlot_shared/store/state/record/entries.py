"""What the record keeps of one command, and how a worker's report changes that. No I/O.

The structs' field names are a stored format.
"""

import posixpath
import shlex
from datetime import datetime
from typing import TypeVar

import msgspec
from msgspec import Struct

from sandlot_shared.protocol import calls, wire
from sandlot_shared.protocol.command_reports import CommandReport, Tail
from sandlot_shared.runtime import keys

_PURPOSE = "record"
_MAX_SIZE_BYTES = 2**63 - 1
# The guest keeps 1 KiB of a command's id, user and arguments, so a longer line may have been cut.
_GUEST_LINE_BYTES = 900
# How the guest labels a cell.
_CELL_ARGV = ["python3", "-c", "--"]

T = TypeVar("T")
Output = dict[calls.OutputStream, bytes]


class Stream(Struct):
    size_bytes: int = 0
    kept_bytes: int = 0
    offset: int = 0
    """Where the kept bytes end in the guest. After a rollback it is less than `size_bytes`."""


class Facts(Struct, kw_only=True, omit_defaults=True):
    line: str
    line_truncated: bool = False
    kind: str = "command"
    session: str | None = None
    service: str | None = None
    argv: list[str] = []
    cwd: str | None = None
    user: str = ""
    pid: int = 0
    pty: bool = False
    watch: tuple[int, int] = (0, 0)
    started_at: datetime | None = None
    """By the clock of the worker that started it."""
    ended_at: datetime | None = None
    outcome: str | None = None
    exit_code: int | None = None
    streams: dict[calls.OutputStream, Stream] = {}


def of_start(start: calls.StartCommand) -> Facts:
    """It takes neither the variables nor the input."""
    argv = start.argv or []
    line = (start.shell or (shlex.join(argv) if any(argv) else "")).encode()
    return Facts(
        line=line[: wire.MAX_RECORDED_BYTES].decode(errors="ignore"),
        line_truncated=len(line) > wire.MAX_RECORDED_BYTES,
        kind="code" if start.is_cell else "session" if start.session else "command",
        session=start.session,
        service=start.service,
        cwd=start.cwd,
        user=start.user or "",
        pty=start.terminal is not None,
    )


def of_inherited(status: calls.CommandStatus) -> Facts:
    is_long = len(" ".join([status.id, status.user, *status.argv]).encode()) > _GUEST_LINE_BYTES
    kind = "code" if status.argv[:3] == _CELL_ARGV else "command"
    return Facts(
        line=status.line, line_truncated=is_long, kind=kind, pty=status.pty, service=status.service
    )


def apply(report: CommandReport, facts: Facts, output: Output) -> None:
    """Changes `facts` and `output` in place. The report must not be of an earlier watch."""
    if status := report.status:
        facts.pid, facts.user, facts.argv = status.pid, status.user, status.argv
        if status.cwd and not status.is_queued:
            facts.cwd = posixpath.normpath(status.cwd)
    for name, tail in report.tails.items():
        stream = facts.streams.setdefault(name, Stream())
        if status and report.watch > facts.watch:
            # A rollback takes the stream back. What it had printed stays, and the rest follows it.
            stream.offset = min(stream.offset, status.size_of(name))
        output[name] = _extend(stream, output.get(name, b""), tail)
    facts.watch = report.watch
    facts.started_at = facts.started_at or report.started_at
    if report.end:
        facts.outcome, facts.exit_code = report.end.outcome, report.end.exit_code
        facts.ended_at = report.ended_at


def _extend(stream: Stream, kept: bytes, tail: Tail) -> bytes:
    if (new_bytes := tail.end - stream.offset) > 0:
        # Bytes from before a gap are dropped, so that what is kept is always one piece.
        kept = kept + tail.data[-new_bytes:] if new_bytes <= len(tail.data) else tail.data
        kept = kept[-wire.MAX_RECORDED_BYTES :]
        stream.size_bytes = min(stream.size_bytes + new_bytes, _MAX_SIZE_BYTES)
        stream.offset, stream.kept_bytes = tail.end, len(kept)
    return kept


class Cipher:
    """Encrypts the parts of one entry. They do not decrypt as another entry's."""

    def __init__(self, data_key: bytes, sandbox_id: str, command_id: str) -> None:
        self._key, self._context = data_key, f"{sandbox_id}:{command_id}"

    def seal(self, part: Facts | Output) -> bytes:
        return keys.seal(self._key, _PURPOSE, self._context, msgspec.msgpack.encode(part))

    def facts(self, sealed: bytes) -> Facts:
        return self._unseal(sealed, Facts)

    def output(self, sealed: bytes | None) -> Output:
        return self._unseal(sealed, Output) if sealed else {}

    def _unseal(self, sealed: bytes, kind: type[T]) -> T:
        clear = keys.unseal(self._key, _PURPOSE, self._context, sealed)
        return msgspec.msgpack.decode(clear, type=kind)
