"""Encodes calls as frames of the agent's protocol."""

import hashlib
import os
import shlex
import time
from collections.abc import Iterator

from sandlot_guest import protocol
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.layers import Range
from sandlot_shared.protocol.wire.inside import MAX_PATH_BYTES, TerminalSize

_ENTROPY_BYTES = 32
_MAX_MODE = 0o7777
_KINDS: dict[type, int] = {
    calls.WatchExits: protocol.WATCH_EXITS,
    calls.GetMetrics: protocol.MEASURE,
    calls.ReadFile: protocol.READ_FILE,
    calls.WriteFile: protocol.WRITE_FILE,
    calls.RemoveFile: protocol.REMOVE_FILE,
    calls.ReadTree: protocol.READ_TREE,
    calls.WriteTree: protocol.WRITE_TREE,
    calls.RemoveTree: protocol.REMOVE_TREE,
    calls.StatFile: protocol.STAT,
    calls.ListFolder: protocol.LIST_FOLDER,
    calls.MakeFolder: protocol.MAKE_FOLDER,
    calls.ChangeMode: protocol.CHANGE_MODE,
    calls.ChangeOwner: protocol.CHANGE_OWNER,
    calls.Move: protocol.MOVE,
    calls.WatchFolder: protocol.WATCH_FOLDER,
    calls.KeepWatch: protocol.KEEP_WATCH,
}


def prepare(hostname: str | None, reseed: bool) -> bytes:
    name = _text("hostname", hostname)
    # Derived from the hostname, so that a sandbox keeps its machine id even if it boots from a disk
    # that was never synced.
    machine_id = hashlib.sha256(b"machine-id " + name).hexdigest()[:32].encode() if name else b""
    entropy = os.urandom(_ENTROPY_BYTES) if reseed else b""
    return _request(protocol.PREPARE, [b"%d" % time.time_ns(), name, machine_id, entropy])


def trust(certificate: str) -> bytes:
    return _request(protocol.TRUST, [certificate.encode()])


def sync() -> bytes:
    return _request(protocol.SYNC, [b""])


def mount_volume(drive: int, size_bytes: int, path: str, read_only: bool) -> bytes:
    fields = [b"%d" % drive, b"%d" % size_bytes, _text("path", path), b"1" * read_only]
    return _request(protocol.MOUNT_VOLUME, fields)


def flush_volume(drive: int) -> bytes:
    return _request(protocol.FLUSH_VOLUME, [b"%d" % drive])


def grow_disk(size_bytes: int) -> bytes:
    return _request(protocol.GROW_DISK, [b"%d" % size_bytes])


def find_unused(spans: list[Range], drive: int | None) -> bytes:
    bounds = b" ".join(b"%d %d" % (start, start + length) for start, length in spans)
    return _request(protocol.FIND_UNUSED, [bounds, b"" if drive is None else b"%d" % drive])


def report_free_pages(is_on: bool) -> bytes:
    return _request(protocol.REPORT_FREE_PAGES, [b"on" * is_on])


def await_rest() -> bytes:
    return _request(protocol.AWAIT_IDLE, [b""])


def drop_stale(live_ports: list[int]) -> bytes:
    return _request(protocol.DROP_STALE, [b" ".join(b"%d" % port for port in live_ports)])


def for_call(call: calls.Call) -> bytes:
    match call:
        case calls.StartCommand(session=str()):
            kind = protocol.CODE_CONTEXT if call.is_cell else protocol.SHELL_SESSION
            session = [kind, _text("session", call.session)]
            return _request(protocol.START_IN_SESSION, [*session, *_start_fields(call)])
        case calls.OpenSession():
            texts = (call.kind, call.id, call.fingerprint, call.name, call.user, call.cwd)
            variables = (f"{name}={value}" for name, value in call.env.items())
            return _request(protocol.OPEN_SESSION, _texts("session", *texts, *variables))
        case calls.ListSessions():
            return _request(protocol.LIST_SESSIONS, _texts("session", call.kind, call.only))
        case calls.CloseSession():
            return _request(protocol.CLOSE_SESSION, _texts("session", call.kind, call.reference))
        case calls.RestartContext():
            return _request(protocol.RESTART_CONTEXT, _texts("context", call.reference, call.key))
        case calls.ReadCellReport():
            return _request(protocol.READ_REPORT, [_text("id", call.id)])
        case calls.StartCommand():
            return _in_service(call.service, protocol.START, _start_fields(call))
        case calls.AttachCommand():
            flags = protocol.FOLLOW * call.follow | protocol.DESCRIBE * call.describe
            numbers = (call.stdout_offset, call.stderr_offset, flags)
            return _request(protocol.ATTACH, [_text("id", call.id), *(b"%d" % n for n in numbers)])
        case calls.SignalCommand():
            fields = [_text("id", call.id), b"%d" % call.signal, _text("key", call.key or "")]
            return _request(protocol.SIGNAL, fields)
        case calls.SendInput():
            fields = [_text("id", call.id), _text("key", call.key), b"1" * call.is_last, call.data]
            return _request(protocol.INPUT, fields)
        case calls.Resize():
            return _request(protocol.RESIZE, [_text("id", call.id), _size(call.size)])
        case calls.Connect():
            return _request(protocol.CONNECT, [b"%d" % call.port])
        case calls.ListCommands():
            return _request(protocol.LIST_COMMANDS, [_text("only", str(call.only))])
        case calls.TakeChanges():
            return _request(protocol.TAKE_CHANGES, [_text("id", call.id), b"1" * call.is_last])
        case calls.WriteFile() if call.metadata:
            pairs = [_text("metadata", each) for pair in call.metadata.items() for each in pair]
            return _request(protocol.WRITE_WITH_METADATA, _file_fields(call) + pairs)
        case calls.FileCall(options=calls.FileOptions(drive=int(drive))):
            inner = [b"%d" % _KINDS[type(call)], protocol.pack_fields(_file_fields(call))]
            return _request(protocol.IN_VOLUME, [b"%d" % drive, *inner])
        case calls.FileCall():
            return _in_service(call.options.service, _KINDS[type(call)], _file_fields(call))
    return _request(_KINDS[type(call)], [b""])


def for_piece(piece: bytes | calls.Entry) -> Iterator[bytes]:
    if isinstance(piece, calls.Entry):
        numbers = (
            piece.mode,
            piece.size_bytes,
            int(piece.modified_s * 10**9),
            piece.uid,
            piece.gid,
        )
        yield protocol.frame(
            protocol.ENTRY, protocol.pack_entry(*numbers, piece.name, piece.target)
        )
        return
    for start in range(0, len(piece), protocol.MAX_DATA_BYTES):
        yield protocol.frame(protocol.CHUNK, piece[start : start + protocol.MAX_DATA_BYTES])


def _start_fields(call: calls.StartCommand) -> list[bytes]:
    if call.shell is not None and call.argv is None:
        flags, argv = protocol.SHELL, [_text("shell", call.shell)]
    elif call.argv and call.shell is None and call.session:
        flags, argv = protocol.SHELL, [_text("argv", shlex.join(call.argv))]
    elif call.argv and call.shell is None:
        flags, argv = 0, [_text("argv", argument) for argument in call.argv]
    else:
        raise RequestError(Code.INVALID_REQUEST, "give either shell or argv")
    for name in call.env:
        if not name or "=" in name:
            raise RequestError(Code.INVALID_REQUEST, f"env: {name!r} cannot name a variable")
    from_home = call.from_home or _starts_at_home(_text("cwd", call.cwd))
    flags |= protocol.OPEN_INPUT * call.open_input | protocol.FROM_HOME * from_home
    flags |= protocol.UNTIL_OUTPUT_ENDS * call.until_output_ends | protocol.DESCRIBE * call.describe
    return [
        _text("id", call.id),
        _text("fingerprint", call.fingerprint),
        b"%d" % (flags | protocol.FOLLOW * call.attach | protocol.KEEP_AWAKE * call.keep_awake),
        _text("user", call.user),
        _text("cwd", call.cwd),
        b"" if call.timeout_s is None else b"%f" % call.timeout_s,
        _size(call.terminal),
        _text("note", call.note)[: calls.MAX_NOTE_BYTES],
        b"%d" % len(argv),
        *argv,
        *(_text("env", f"{name}={value}") for name, value in call.env.items()),
        call.stdin or b"",
    ]


def _file_fields(call: calls.FileCall) -> list[bytes]:
    options = call.options
    paths = [_path("path", call.path)]
    if isinstance(call, calls.Move):
        paths.append(_path("to", call.to))
    from_home = options.from_home or _starts_at_home(*paths)
    flags = protocol.FROM_HOME * from_home | protocol.AS_ROOT * options.as_root
    flags |= protocol.IN_PLACE * options.in_place | protocol.DETAILED * options.detailed
    flags |= protocol.METADATA * options.with_metadata
    fields = [paths[0], _text("user", call.user), b"%d" % flags]
    match call:
        case calls.WriteFile() | calls.MakeFolder() | calls.ChangeMode():
            if call.mode is not None and not 0 <= call.mode <= _MAX_MODE:
                raise RequestError(Code.INVALID_REQUEST, f"mode must be from 0 to {_MAX_MODE:#o}")
            fields.append(b"" if call.mode is None else b"%d" % call.mode)
        case calls.ChangeOwner():
            fields += [b"" if each is None else b"%d" % each for each in (call.uid, call.gid)]
        case calls.ListFolder():
            fields += [b"%d" % number for number in (call.depth, call.skipped, call.most)]
        case calls.Move():
            fields.append(paths[1])
        case calls.WatchFolder():
            fields.append(b"1" * call.recursive)
        case calls.KeepWatch():
            fields += [b"1" * call.recursive, _text("id", call.id)]
    return fields


def _starts_at_home(*paths: bytes) -> bool:
    """An agent before protocol 5 reads `~` only under a flag, which covers every path."""
    relative = {path.partition(b"/")[0] for path in paths} - {b""}
    return relative == {b"~"}


def _path(field: str, path: bytes) -> bytes:
    if not path:
        raise RequestError(Code.INVALID_REQUEST, f"{field} must not be empty")
    if b"\0" in (raw := os.fsencode(path)):
        raise RequestError(Code.INVALID_REQUEST, f"{field} must not hold a NUL")
    if len(raw) > MAX_PATH_BYTES:
        message = f"{field} is over the limit of {MAX_PATH_BYTES} bytes"
        raise RequestError(Code.INVALID_REQUEST, message)
    return raw


def _size(size: TerminalSize | None) -> bytes:
    return b"%d %d" % (size.columns, size.rows) if size else b""


def _text(field: str, value: str | None) -> bytes:
    if value is None:
        return b""
    if "\0" in value:
        raise RequestError(Code.INVALID_REQUEST, f"{field} must not hold a NUL")
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise RequestError(Code.INVALID_REQUEST, f"{field} is not valid Unicode") from None


def _texts(field: str, *values: str | None) -> list[bytes]:
    return [_text(field, value) for value in values]


def _in_service(service: str | None, kind: int, fields: list[bytes]) -> bytes:
    if service is None:
        return _request(kind, fields)
    inner = [b"%d" % kind, protocol.pack_fields(fields)]
    return _request(protocol.IN_SERVICE, [_text("service", service), *inner])


def _request(kind: int, fields: list[bytes]) -> bytes:
    payload = protocol.pack_fields(fields)
    if len(payload) > protocol.MAX_REQUEST_BYTES:
        raise RequestError(
            Code.TOO_LARGE, f"a call takes at most {protocol.MAX_REQUEST_BYTES} bytes"
        )
    return protocol.frame(kind, payload)
