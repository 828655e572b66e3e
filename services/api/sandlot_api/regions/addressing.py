"""Reads from a request which resource it is for, and so which region must serve it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from sandlot_api.http import problems
from sandlot_api.http.asgi import ErrorResponse
from sandlot_api.http.sse import MEDIA_TYPE as EVENT_STREAM

S = TypeVar("S", bound=msgspec.Struct)

_OF_AN_ID = re.compile(r"/v1/(?:sandboxes|operations|snapshots|volumes)/([^/]+)(.*)", re.DOTALL)
# Ports are among them, because a port's URL is made from the request's Host.
_STREAMS = re.compile(r"/(files|archive|upload|ports/.*|.*/events)/?")
# A list that is filtered by an id is answered by that id's region.
_FILTERED_LISTS = ("/v1/events", "/v1/operations", "/v1/snapshots")
_ID_FILTERS = ("sandbox_id", "target_id", "operation_id")
_CREATES = ("/v1/sandboxes", "/v1/sandboxes/batch")


class Wishes(msgspec.Struct):
    """What a create's body says of its place."""

    region: str | None = None
    regions: list[str] | None = None
    snapshot_id: str | None = None
    volumes: list[msgspec.Raw] | None = None


def as_problem(error: Exception) -> ErrorResponse:
    problem = problems.problem_of(error)
    return problem.status, problems.MEDIA_TYPE, problem


@dataclass(frozen=True)
class Address:
    references: tuple[str, ...] = ()
    """What may be ids. The first that is one decides."""
    api_key: str | None = None
    """None for a port, or a call with a sandbox's token. Only its owner can authenticate those."""
    is_native: bool = False
    is_stream: bool = True
    names_sandbox: bool = False
    """Whether its first reference may be a sandbox's name."""
    waits_for_move: bool = True
    """False for what reads a sandbox's state or history, deletes it, or moves it."""
    wishes_of: Callable[[bytes], Wishes] | None = None
    """Only a create has this."""
    render_error: Callable[[Exception], ErrorResponse] = as_problem
    refusal: Exception | None = None
    """Why the resource could not be told."""


def native(scope: Any) -> Address:
    path = scope["path"]
    if not path.startswith("/v1/") or path.startswith("/v1/admin/"):
        return Address()
    # A browser gives a WebSocket its key as a subprotocol.
    offered = [each[4:] for each in scope.get("subprotocols", ()) if each.startswith("key.")]
    key = offered[0] if offered else header(scope, b"authorization").partition(" ")[2].strip()
    if scope.get("method") == "POST" and path.rstrip("/") in _CREATES:
        return Address((), key, True, False, wishes_of=lambda body: peek(body, Wishes))
    is_stream = scope["type"] != "http" or EVENT_STREAM in header(scope, b"accept")
    references: tuple[str, ...] = ()
    names_sandbox = waits = False
    if found := _OF_AN_ID.fullmatch(path):
        references, is_stream = (found[1],), is_stream or bool(_STREAMS.fullmatch(found[2]))
        names_sandbox, rest = path.startswith("/v1/sandboxes/"), found[2].rstrip("/")
        waits = names_sandbox and (rest not in ("", "/move") or scope.get("method") == "PATCH")
    elif path in _FILTERED_LISTS:
        references = tuple(value for name, value in query(scope).items() if name in _ID_FILTERS)
        names_sandbox = references == (query(scope).get("sandbox_id"),)
    return Address(references, key, True, is_stream, names_sandbox, waits)


def header(scope: Any, name: bytes) -> str:
    return str(dict(scope["headers"]).get(name, b"").decode("latin-1")).strip()


def query(scope: Any) -> dict[str, str]:
    return dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))


def peek(body: bytes, kind: type[S]) -> S:
    """A body that does not decode gives the defaults. Its route will say what is wrong with it."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(body, type=kind)
    return kind()
