"""A sandbox's logs: its history, and its record of commands if it has one."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, NamedTuple

import msgspec
from litestar import get
from litestar.params import Parameter

from sandlot_api.e2b.bodies import Json
from sandlot_api.e2b.errors import E2bError
from sandlot_api.http.caller import Caller, HttpRequest, caller_of
from sandlot_api.http.scopes import READ
from sandlot_api.usecases import record, withholding
from sandlot_shared.domain.events import Recorded
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import Filter, Place
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.log import history
from sandlot_shared.store.state.record import reading

Level = Literal["debug", "info", "warn", "error"]

_MAX_ENTRIES = 1000
_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
# E2B's CLI cuts a string at 10,000 characters.
_MAX_DATA_LENGTH = 8000
_COMMAND_TYPES = ("command.started", "command.exited")
_TYPES_OF_LEVEL: dict[Level, tuple[str, ...]] = {
    "debug": ("file.transferred", "egress.allowed"),
    "info": (
        *("sandbox.created", "sandbox.paused", "sandbox.suspended", "sandbox.woken"),
        *("sandbox.rolled_back", "sandbox.recovered", "sandbox.network_changed", "sandbox.deleted"),
        "sandbox.resized",
        *_COMMAND_TYPES,
    ),
    "warn": ("sandbox.held", "sandbox.restored", "egress.denied", "activity.dropped"),
    "error": ("sandbox.failed", "operation.failed"),
}
_LEVELS = {kind: level for level, kinds in _TYPES_OF_LEVEL.items() for kind in kinds}


class Entry(NamedTuple):
    at_ms: int
    level: Level
    message: str
    fields: Json


class Source(NamedTuple):
    entries: list[Entry]
    complete_until_ms: int | None
    """Set if it has more entries than these."""


@get("/sandboxes/{sandbox_id:str}/logs", opt=READ)
async def get_logs(
    request: HttpRequest,
    sandbox_id: str,
    start: Annotated[int, Parameter(ge=0, le=10**14)] = 0,
    limit: Annotated[int, Parameter(ge=1, le=_MAX_ENTRIES)] = _MAX_ENTRIES,
) -> Json:
    """Oldest first, in any state of the sandbox.

    A client goes on from the millisecond after its last entry, so a page never ends within one.
    """
    if not is_id(sandbox_id, Kind.SANDBOX):
        raise E2bError(404, f"there is no sandbox {sandbox_id}")
    caller = caller_of(request)
    sandbox = await caller.sandbox(sandbox_id)
    shows_record = sandbox.spec.record and caller.may_see_inside
    types = tuple(each for each in _LEVELS if not (shows_record and each in _COMMAND_TYPES))
    sources = [await _from_history(caller, sandbox, types, start)]
    if shows_record:
        sources.append(await _from_record(caller, sandbox, start))
    found = [entry for each in sources for entry in each.entries if entry.at_ms >= start]
    found.sort(key=lambda entry: entry.at_ms)
    ends = [each.complete_until_ms for each in sources if (each.complete_until_ms or 0) >= start]
    ends += [entry.at_ms for entry in found[limit - 1 : limit]]
    if end_ms := min(filter(None, ends), default=None):
        found = [entry for entry in found if entry.at_ms <= end_ms]
    return {"logs": list(map(_as_line, found)), "logEntries": list(map(_as_fields, found))}


async def _from_history(
    caller: Caller, sandbox: Sandbox, types: tuple[str, ...], start_ms: int
) -> Source:
    store, wanted = caller.store, Filter(sandbox_id=sandbox.id, types=types)
    after = await history.last_before(store, caller.tenant_id, _time(start_ms)) if start_ms else 0
    scan = await history.scan(store, caller.tenant_id, wanted, Place(after), limit=_MAX_ENTRIES)
    entries = [_of_event(caller, history.decoded(each), each.type) for each in scan.events]
    return Source(entries, entries[-1].at_ms if scan.has_more else None)


async def _from_record(caller: Caller, sandbox: Sandbox, start_ms: int) -> Source:
    found = await record.search(caller, sandbox, reading.Query(since=_time(start_ms)))
    entries = [entry for each in found for entry in _of_command(each, is_first_page=not start_ms)]
    return Source(entries, _milliseconds(found[-1].started_at) if found.has_more else None)


def _of_event(caller: Caller, recorded: Recorded, kind: str) -> Entry:
    data = msgspec.to_builtins(recorded.event)
    fields: Json = {
        name: value
        for name, value in data.items()
        if isinstance(value, str | int | float) and name != "type"
    }
    if failure := data.get("failure"):
        cause, why = failure["cause"], failure["message"]
        shown = why if caller.may_see_inside else withholding.message(cause, why)
        fields |= {"cause": cause, "error": shown}
    has_failed = kind == "command.exited" and data.get("exit_code") != 0
    return Entry(_milliseconds(recorded.at), "warn" if has_failed else _LEVELS[kind], kind, fields)


def _of_command(command: wire.CommandInfo, is_first_page: bool) -> Iterator[Entry]:
    """The record has no time for each line, so all output stands at the command's last change.

    Only the first page has a running command's output, or each poll would repeat it.
    """
    which: Json = {"command_id": command.id}
    start = {"command": command.line, "cwd": command.cwd, "user": command.user, "pid": command.pid}
    yield Entry(_milliseconds(command.started_at), "info", "command.started", which | start)
    at_ms = _milliseconds(command.changed_at or command.started_at)
    if command.outcome or is_first_page:
        for stream, text in (("stdout", command.stdout or ""), ("stderr", command.stderr or "")):
            for at in range(0, len(text), _MAX_DATA_LENGTH):
                data = which | {"data": text[at : at + _MAX_DATA_LENGTH]}
                yield Entry(at_ms, "info", f"command.{stream}", data)
    if command.outcome:
        end = {
            "outcome": command.outcome,
            "exit_code": command.exit_code,
            "truncated": command.truncated,
        }
        level: Level = "info" if command.exit_code == 0 else "warn"
        yield Entry(at_ms, level, "command.exited", which | end)


def _as_line(entry: Entry) -> Json:
    """The CLI's `--loggers` selects by `logger`."""
    head = {"level": entry.level, "logger": entry.message.split(".")[0], "message": entry.message}
    line = msgspec.json.encode(head | entry.fields).decode()
    return {"timestamp": _time(entry.at_ms), "line": line}


def _as_fields(entry: Entry) -> Json:
    return {
        "timestamp": _time(entry.at_ms),
        "level": entry.level,
        "message": entry.message,
        "fields": {name: str(value) for name, value in entry.fields.items() if value is not None},
    }


def _time(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * _MILLISECOND


def _milliseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _MILLISECOND


ROUTES = [get_logs]
