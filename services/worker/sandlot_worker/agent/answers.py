"""Decodes and validates the agent's answers. No I/O.

`decode` checks a single frame. A `Check` verifies that a call's answers have the right types, order
and number.
"""

import math
import stat
import struct
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from sandlot_guest import protocol
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.wire import Metrics, Outcome, SessionInfo

_STREAMS: dict[int, calls.OutputStream] = {protocol.STDOUT: "stdout", protocol.STDERR: "stderr"}
_OUTCOMES: dict[int, Outcome] = {
    protocol.EXITED: "exited",
    protocol.SIGNALED: "signaled",
    protocol.TIMED_OUT: "timed_out",
    protocol.OUT_OF_MEMORY: "out_of_memory",
}
# The error codes that a guest may send. With others it could pose as the platform, say by claiming
# that the caller's key is wrong.
_CODES = {
    code.encode(): code
    for code in (
        *(Code.INVALID_REQUEST, Code.PERMISSION_DENIED, Code.NOT_FOUND, Code.FILE_NOT_FOUND),
        *(Code.TOO_LARGE, Code.IDEMPOTENCY_MISMATCH, Code.TOO_MANY, Code.DISK_FULL),
        *(Code.GUEST_ERROR, Code.INPUT_CLOSED, Code.PORT_UNREACHABLE),
        *(Code.NAME_TAKEN, Code.SESSION_ENDED, Code.UNSATISFIABLE),
    )
}
# For the refusal of a request that an agent does not know.
_OLD_AGENT = (
    ", since its memory comes from an earlier release; make a new sandbox (build its template "
    "again first), or suspend this one and wake it without its memory, which keeps its files"
)
_MAX_MESSAGE_BYTES = 1024
_MAX_PATH_BYTES = 4096
_MAX_RECORD_BYTES = 4 * _MAX_PATH_BYTES
_CHANGES = {
    protocol.CREATED: "created",
    protocol.WRITTEN: "written",
    protocol.REMOVED: "removed",
    protocol.MOVED_AWAY: "moved_away",
    protocol.ATTRIBUTES_CHANGED: "attributes_changed",
    protocol.OVERFLOWED: "overflowed",
}
_MAX_OFFSET = 2**63 - 1
# The agent sends buffered output in large frames, so a read that does not follow the command needs
# few.
_MAX_BUFFERED_FRAMES = 1024
_MAX_COMMANDS = 2048


def protocol_error(what: str) -> RequestError:
    return RequestError(Code.GUEST_ERROR, f"the sandbox's agent sent {what}")


def decode(kind: int, payload: bytes) -> calls.Answer:
    """Raises `RequestError` if the frame is malformed, or is the agent's refusal."""
    try:
        match kind:
            case protocol.DONE if not payload:
                return calls.Done()
            case protocol.OUTPUT if len(payload) > protocol.OUTPUT_HEAD.size:
                stream, offset = protocol.OUTPUT_HEAD.unpack_from(payload)
                return calls.Output(_STREAMS[stream], offset, payload[protocol.OUTPUT_HEAD.size :])
            case protocol.GAP:
                stream, offset, size_bytes = protocol.GAP_BODY.unpack(payload)
                return calls.Gap(_STREAMS[stream], offset, size_bytes)
            case protocol.EXIT | protocol.EXIT_OUTPUT_OPEN:
                outcome, exit_code = protocol.EXIT_BODY.unpack(payload)
                is_open = kind == protocol.EXIT_OUTPUT_OPEN
                return calls.Exit(_OUTCOMES[outcome], exit_code, output_open=is_open)
            case protocol.CHUNK if payload:
                return calls.Chunk(payload)
            case protocol.FILE_END:
                (size_bytes,) = protocol.FILE_END_HEAD.unpack_from(payload)
                path = _text(payload[protocol.FILE_END_HEAD.size :], _MAX_PATH_BYTES)
                return calls.FileEnd(path, size_bytes)
            case protocol.ENTRY if len(payload) <= _MAX_RECORD_BYTES + protocol.MAX_METADATA_BYTES:
                return _entry(payload)
            case protocol.CHANGE if 0 < len(payload) <= _MAX_RECORD_BYTES:
                return calls.Change(_CHANGES[payload[0]], payload[1:])
            case protocol.COMMAND if len(payload) <= _MAX_RECORD_BYTES:
                return _command(payload)
            case protocol.DESCRIPTION if len(payload) <= _MAX_RECORD_BYTES:
                folder, _, rest = payload.partition(b"\0")
                return replace(_command(rest), cwd=_text(folder, _MAX_PATH_BYTES))
            case protocol.OF_SERVICE:
                service, _, rest = payload.partition(b"\0")
                if rest and rest[0] in (protocol.COMMAND, protocol.DESCRIPTION):
                    return replace(
                        decode(rest[0], rest[1:]), service=_text(service, _MAX_PATH_BYTES)
                    )
            case protocol.SESSION if len(payload) <= _MAX_RECORD_BYTES:
                return _session(payload)
            case protocol.USAGE:
                return _usage(payload)
            case protocol.REFUSED:
                code, _, message = payload.partition(b"\0")
                advice = _OLD_AGENT if message.startswith(b"this sandbox's agent (") else ""
                raise RequestError(_CODES[code], _text(message, _MAX_MESSAGE_BYTES) + advice)
    except (struct.error, KeyError, ValueError):
        pass
    raise protocol_error(f"a malformed frame of kind {kind}")


def _entry(payload: bytes) -> calls.Entry:
    mode, size_bytes, modified_ns, uid, gid, name, rest = protocol.unpack_entry(payload)
    (target, *more), details = rest.split(b"\0"), None
    if more:
        owner, group, real_path, real_mode, *pairs = more
        names = _text(owner, _MAX_PATH_BYTES), _text(group, _MAX_PATH_BYTES)
        details = calls.Details(*names, real_path, int(real_mode) & 0xFFFF, _metadata(pairs))
    modified_s = modified_ns / 1e9
    return calls.Entry(name, mode & 0xFFFF, size_bytes, modified_s, target, uid, gid, details)


def _metadata(pairs: list[bytes]) -> dict[str, str]:
    """A program in the guest can set any bytes. Pairs that are not UTF-8 are left out."""
    metadata = {}
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        with suppress(UnicodeDecodeError):
            metadata[key.decode()] = value.decode()
    return metadata


def _command(payload: bytes) -> calls.CommandStatus:
    pid, started_ns, pty, *sizes, ended, outcome, code = protocol.COMMAND_HEAD.unpack_from(payload)
    fields = protocol.unpack_fields(payload[protocol.COMMAND_HEAD.size :])
    command_id, user, note, *argv = (_text(field, _MAX_RECORD_BYTES) for field in fields)
    end = calls.Exit(_OUTCOMES[outcome], code) if ended else None
    return calls.CommandStatus(command_id, pid, user, argv, pty, started_ns, end, note, *sizes)


def _session(payload: bytes) -> calls.SessionStatus:
    fields = (_text(field, _MAX_PATH_BYTES) for field in protocol.unpack_fields(payload))
    session_id, name, user, command_id, ended, cwd = fields
    info = SessionInfo(
        id=session_id,
        name=name or None,
        user=user,
        cwd=cwd or None,
        command_id=command_id or None,
        ended=ended or None,
    )
    return calls.SessionStatus(info)


def _usage(payload: bytes) -> calls.Usage:
    share, *rest = numbers = protocol.USAGE_BODY.unpack(payload)
    if not all(0 <= number < math.inf for number in numbers):
        raise ValueError(numbers)
    values = (round(min(share, 1) * 100, 1), *rest)
    return calls.Usage(Metrics(**dict(zip(Metrics.__struct_fields__, values, strict=True))))


def _text(raw: bytes, limit: int) -> str:
    return raw[:limit].replace(b"\0", b"").decode(errors="replace")


def unexpected(answer: calls.Answer) -> RequestError:
    return protocol_error(f"an unexpected {type(answer).__name__}")


class Check(Protocol):
    def is_last(self, answer: calls.Answer) -> bool:
        """Whether this answer ends the call. Raises `RequestError` if it is out of place."""


def check_for(call: calls.Call) -> Check | None:
    """The check for the answers after a call's first `Done`, or None if that ends the call."""
    match call:
        case calls.StartCommand(attach=True):
            return OutputCheck(0, 0, follow=True, describe=call.describe)
        case calls.AttachCommand():
            return OutputCheck(call.stdout_offset, call.stderr_offset, call.follow, call.describe)
        case calls.ReadFile() | calls.ReadCellReport():
            return DownloadCheck()
        case calls.ReadTree():
            return TreeCheck()
        case calls.Connect():
            return TunnelCheck()
        case calls.ListFolder():
            return ListCheck(calls.Entry, 0, call.most)
        case (
            calls.StatFile()
            | calls.MakeFolder()
            | calls.ChangeMode()
            | calls.ChangeOwner()
            | calls.Move()
        ):
            return ListCheck(calls.Entry, 1, 1)
        case calls.RemoveTree() | calls.KeepWatch():
            return ListCheck(calls.Entry, 0, 0)
        case calls.GetMetrics():
            return ListCheck(calls.Usage, 1, 1)
        case calls.ListCommands():
            return ListCheck(calls.CommandStatus, 0, _MAX_COMMANDS)
        case calls.OpenSession():
            return ListCheck(calls.SessionStatus, 1, 1)
        case calls.ListSessions():
            return ListCheck(calls.SessionStatus, int(bool(call.only)), _MAX_COMMANDS)
        case calls.WatchExits():
            return ListCheck(calls.CommandStatus, 0, None)
        case calls.TakeChanges():
            return ListCheck(calls.Change, 0, protocol.MAX_KEPT_CHANGES)
        case calls.WatchFolder():
            return ListCheck(calls.Change, 0, None)
    return None


class ListCheck:
    def __init__(self, kind: type, least: int, most: int | None) -> None:
        self._kind, self._least, self._most = kind, least, most
        self._count = 0

    def is_last(self, answer: calls.Answer) -> bool:
        if isinstance(answer, calls.Done) and self._count >= self._least:
            return True
        if not isinstance(answer, self._kind) or self._count == self._most:
            raise unexpected(answer)
        self._count += 1
        return False


class TreeCheck:
    """Each file must be as long as its entry says, or its bytes could pass for more entries."""

    def __init__(self) -> None:
        self._left = 0

    def is_last(self, answer: calls.Answer) -> bool:
        if isinstance(answer, calls.Chunk) and len(answer.data) <= self._left:
            self._left -= len(answer.data)
        elif isinstance(answer, calls.Entry) and not self._left:
            if {b"", b".", b".."} & set(answer.name.split(b"/")):
                raise protocol_error("a name that leads out of the folder")
            is_file = not (stat.S_ISDIR(answer.mode) or stat.S_ISLNK(answer.mode))
            if is_file and answer.target:
                raise protocol_error("a hard link")
            self._left = answer.size_bytes * is_file
        elif self._left or not isinstance(answer, calls.Done):
            raise unexpected(answer)
        return isinstance(answer, calls.Done)


class TunnelCheck:
    def __init__(self) -> None:
        self._expected: tuple[type, ...] = (calls.Chunk, calls.Done)

    def is_last(self, answer: calls.Answer) -> bool:
        if not isinstance(answer, self._expected):
            raise unexpected(answer)
        if isinstance(answer, calls.Done):
            self._expected = (calls.FileEnd,)
        return isinstance(answer, calls.FileEnd)


class OutputCheck:
    """Each stream must continue exactly at the offset where it left off."""

    def __init__(
        self, stdout_offset: int, stderr_offset: int, follow: bool, describe: bool
    ) -> None:
        self._may_describe = describe
        self._offsets = {"stdout": stdout_offset, "stderr": stderr_offset}
        self._follow = follow
        self._frames = 0
        self._data_bytes = 0

    def is_last(self, answer: calls.Answer) -> bool:
        match answer:
            case calls.Output():
                self._data_bytes += len(answer.data)
                self._advance(answer.stream, answer.offset, len(answer.data))
            case calls.Gap():
                self._advance(answer.stream, answer.offset, answer.size_bytes)
            case calls.CommandStatus() if self._may_describe:
                self._may_describe = False
            case calls.Exit():
                return True
            case calls.Done() if not self._follow:
                return True
            case _:
                raise unexpected(answer)
        return False

    def _advance(self, stream: str, offset: int, size_bytes: int) -> None:
        if offset != self._offsets[stream] or not 0 < size_bytes <= _MAX_OFFSET - offset:
            raise protocol_error(f"{size_bytes} bytes of {stream} at offset {offset}")
        self._offsets[stream] += size_bytes
        self._frames += 1
        if not self._follow and (
            self._frames > _MAX_BUFFERED_FRAMES
            or self._data_bytes > len(self._offsets) * protocol.MAX_BUFFERED_BYTES
        ):
            raise protocol_error("more output than it can hold")


class DownloadCheck:
    def __init__(self) -> None:
        self._size_bytes = 0

    def is_last(self, answer: calls.Answer) -> bool:
        if isinstance(answer, calls.Chunk):
            self._size_bytes += len(answer.data)
            return False
        check_file_end(answer, self._size_bytes)
        return True


def check_file_end(answer: calls.Answer, size_bytes: int) -> None:
    if not isinstance(answer, calls.FileEnd):
        raise unexpected(answer)
    if answer.size_bytes != size_bytes:
        raise protocol_error(f"a size of {answer.size_bytes} for a file of {size_bytes} bytes")
