"""One HTTP call as data, so that a retry sends exactly the same thing."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sandlot._http.transport import Reader
from sandlot.errors import api_error, invalid_request

OPERATIONS = "/v1/operations"
SANDBOXES = "/v1/sandboxes"
SNAPSHOTS = "/v1/snapshots"

_TIMERS = ("idle_timeout_s", "timeout_s", "checkpoint_every_s", "replica_region")
_REFERENCE = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.@-]*")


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
    sent_to: list[str] = field(default_factory=list, compare=False)
    """The address of each attempt that may have arrived. The call's copies share the list."""


def post(path: str, fields: Mapping[str, Any] | None = None) -> Call:
    """A POST with a new idempotency key, so the server acts once however often it is sent."""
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
        # Name the field but not its text, which may be a secret.
        raise invalid_request(
            f"{_field_holding(error.object, fields)}: is not valid UTF-8"
        ) from None
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Call(method, path, headers=headers, body=body)


def _field_holding(text: str, fields: Mapping[str, Any]) -> str:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            if keys := [key for key, each in value.items() if each == text]:
                return f"{name}[{keys[0]!a}]"
        elif value == text or (isinstance(value, list | tuple) and text in value):
            return name
    return "a text in the request"


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def with_null_timers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Encodes timers that are None as null, which turns them off. Other Nones are left out."""
    off = [name for name in _TIMERS if name in fields and fields[name] is None]
    return {**fields, **dict.fromkeys(off, msgspec.Raw(b"null"))}


def path_of(collection: str, reference: str) -> str:
    """The resource's path. Refuses text such as "" or "..", which would address another route."""
    if not _REFERENCE.fullmatch(reference):
        name, equals, _ = reference.partition("=")
        shown = f"{name}=..." if equals else name
        raise api_error(f"{shown!r} is neither an id nor a name", "not_found", 404)
    return f"{collection}/{reference}"


def check_options(given: Mapping[str, object], known: frozenset[str]) -> None:
    """Refuses unknown keyword arguments, since a mistyped filter would match everything."""
    if unknown := given.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; choose from {', '.join(sorted(known))}")
