"""What a worker reports of the commands of a sandbox with `record`.

A report holds all that its worker has seen of the command, so reports may be lost, repeated or
reordered. They travel encrypted with the worker's key.
"""

from datetime import datetime

import msgspec
from msgspec import Struct

from sandlot_shared.protocol import calls
from sandlot_shared.runtime import keys

_PURPOSE = "command-report"


class Tail(Struct):
    """The last bytes of a stream, which end at the offset `end` in the guest."""

    data: bytes = b""
    end: int = 0


class CommandReport(Struct, kw_only=True):
    sandbox_id: str
    command_id: str
    watch: tuple[int, int]
    """The placement's epoch, and the time in ns at which the worker began to watch the command.

    A wake, a rollback and a worker's restart each begin a later watch.
    """
    status: calls.CommandStatus | None = None
    """As the guest first gave it during this watch."""
    may_be_inherited: bool = False
    """It was running in the snapshot that the VM started from, so no caller may have started it."""
    started_at: datetime | None = None
    ended_at: datetime | None = None
    end: calls.Exit | None = None
    """Set once its output is complete."""
    is_forgotten: bool = False
    """The guest no longer knows the command."""
    tails: dict[calls.OutputStream, Tail] = {}


def seal(worker_key: bytes, report: CommandReport) -> bytes:
    return keys.seal(worker_key, _PURPOSE, "", msgspec.msgpack.encode(report))


def unseal(worker_key: bytes, sealed: bytes) -> CommandReport:
    return msgspec.msgpack.decode(keys.unseal(worker_key, _PURPOSE, "", sealed), type=CommandReport)
