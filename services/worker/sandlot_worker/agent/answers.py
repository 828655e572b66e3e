"""An agent's frames as answers, refusing all that an honest agent would not send. No I/O."""

import math
import struct

from sandlot_guest import protocol
from sandlot_shared import calls
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.wire import Metrics, Outcome

_STREAMS: dict[int, calls.OutputStream] = {protocol.STDOUT: "stdout", protocol.STDERR: "stderr"}
_OUTCOMES: dict[int, Outcome] = {
    protocol.EXITED: "exited",
    protocol.SIGNALED: "signaled",
    protocol.TIMED_OUT: "timed_out",
    protocol.OUT_OF_MEMORY: "out_of_memory",
}
# A guest may not pose as the platform, say by claiming that the caller's key is wrong.
_CODES = {
    code.encode(): code
    for code in (
        *(Code.INVALID_REQUEST, Code.PERMISSION_DENIED, Code.NOT_FOUND, Code.FILE_NOT_FOUND),
        *(Code.TOO_LARGE, Code.IDEMPOTENCY_MISMATCH, Code.TOO_MANY, Code.DISK_FULL),
        *(Code.GUEST_ERROR, Code.INPUT_CLOSED, Code.PORT_UNREACHABLE),
    )
}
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


def garbage(what: str) -> Refusal:
    return Refusal(Code.GUEST_ERROR, f"the sandbox's agent sent {what}")


def decode(kind: int, payload: bytes) -> calls.Answer:
    """Raises the refusal, if the frame is one."""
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
            case protocol.EXIT:
                outcome, exit_code = protocol.EXIT_BODY.unpack(payload)
                return calls.Exit(_OUTCOMES[outcome], exit_code)
            case protocol.CHUNK if payload:
                return calls.Chunk(payload)
            case protocol.FILE_END:
                (size_bytes,) = protocol.FILE_END_HEAD.unpack_from(payload)
                path = _text(payload[protocol.FILE_END_HEAD.size :], _MAX_PATH_BYTES)
                return calls.FileEnd(path, size_bytes)
            case protocol.ENTRY if len(payload) <= _MAX_RECORD_BYTES:
                return _entry(payload)
            case protocol.CHANGE if 0 < len(payload) <= _MAX_RECORD_BYTES:
                return calls.Change(_CHANGES[payload[0]], payload[1:])
            case protocol.COMMAND if len(payload) <= _MAX_RECORD_BYTES:
                return _command(payload)
            case protocol.USAGE:
                return _usage(payload)
            case protocol.REFUSED:
                code, _, message = payload.partition(b"\0")
                raise Refusal(_CODES[code], _text(message, _MAX_MESSAGE_BYTES))
    except (struct.error, KeyError, ValueError):
        pass
    raise garbage(f"a malformed frame of kind {kind}")


def _entry(payload: bytes) -> calls.Entry:
    mode, size_bytes, modified_ns, uid, gid, name, rest = protocol.unpack_entry(payload)
    (target, *more), details = rest.split(b"\0"), None
    if more:
        owner, group, real_path, real_mode = more
        names = _text(owner, _MAX_PATH_BYTES), _text(group, _MAX_PATH_BYTES)
        details = calls.Details(*names, real_path, int(real_mode) & 0xFFFF)
    modified_s = modified_ns / 1e9
    return calls.Entry(name, mode & 0xFFFF, size_bytes, modified_s, target, uid, gid, details)


def _command(payload: bytes) -> calls.CommandFacts:
    pid, started_ns, pty, *sizes, ended, outcome, code = protocol.COMMAND_HEAD.unpack_from(payload)
    fields = protocol.unpack_fields(payload[protocol.COMMAND_HEAD.size :])
    command_id, user, note, *argv = (_text(field, _MAX_RECORD_BYTES) for field in fields)
    end = calls.Exit(_OUTCOMES[outcome], code) if ended else None
    return calls.CommandFacts(command_id, pid, user, argv, pty, started_ns, end, note, *sizes)


def _usage(payload: bytes) -> calls.Usage:
    share, *rest = numbers = protocol.USAGE_BODY.unpack(payload)
    if not all(0 <= number < math.inf for number in numbers):
        raise ValueError(numbers)
    values = (round(min(share, 1) * 100, 1), *rest)
    return calls.Usage(Metrics(**dict(zip(Metrics.__struct_fields__, values, strict=True))))


def _text(raw: bytes, limit: int) -> str:
    return raw[:limit].replace(b"\0", b"").decode(errors="replace")


def unexpected(answer: calls.Answer) -> Refusal:
    return garbage(f"an unexpected {type(answer).__name__}")
