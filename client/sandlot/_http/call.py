"""One HTTP call as data, so that a retry sends exactly the same thing."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sandlot._http.transport import Reader
from sandlot.errors import api_error, invalid_request

SANDBOXES = "/v1/sandboxes"
SNAPSHOTS = "/v1/snapshots"

_TIMERS = ("idle_timeout_s", "timeout_s", "checkpoint_every_s")
_REFERENCE = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*")


@dataclass(frozen=True)
class Call:
    """`wait_s` is how long the server may hold its answer. None in `query` leaves a key out.

    With `may_wake`, the server first wakes a suspended sandbox, and is silent meanwhile.
    """

    method: str
    path: str
    query: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | Reader | None = None
    wait_s: float = 0
    may_wake: bool = False


def post(path: str, fields: Mapping[str, Any] | None = None) -> Call:
    """The key is drawn once, so the server acts once however often the call is sent."""
    headers = {"Idempotency-Key": os.urandom(16).hex()}
    if fields is None:
        return Call("POST", path, headers=headers)
    return with_json("POST", path, fields, headers)


def with_json(
    method: str, path: str, fields: Mapping[str, Any], headers: Mapping[str, str] | None = None
) -> Call:
    try:
        body = msgspec.json.encode(without_none(fields))
    except UnicodeEncodeError as error:
        raise invalid_request(f"{error.object[:80]!a} is not valid UTF-8") from None
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Call(method, path, headers=headers, body=body)


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def with_null_timers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """None turns a sandbox's timer off, so there it must reach the server as null."""
    off = [name for name in _TIMERS if name in fields and fields[name] is None]
    return {**fields, **dict.fromkeys(off, msgspec.Raw(b"null"))}


def path_of(collection: str, reference: str) -> str:
    """Text such as "" or ".." would address another route, so it never gets into a path."""
    if not _REFERENCE.fullmatch(reference):
        raise api_error(f"{reference!r} is neither an id nor a name", "not_found", 404)
    return f"{collection}/{reference}"


def check_options(given: Mapping[str, object], known: frozenset[str]) -> None:
    """`**options` takes any name, and a mistyped filter would match everything."""
    if unknown := given.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; choose from {', '.join(sorted(known))}")
