"""Sends a request on to the region that it concerns. A stream is redirected there instead."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from sandlot_api.asgi import refuse, respond, target_of
from sandlot_api.caller import Backend
from sandlot_api.ports.front import as_problem
from sandlot_api.regions import remote
from sandlot_api.regions.peers import PART_BYTES
from sandlot_api.sse import MEDIA_TYPE as EVENT_STREAM
from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.ids import Kind, region_of
from sandlot_shared.store import tenants

_KINDS = (Kind.SANDBOX, Kind.OPERATION, Kind.SNAPSHOT)
_OF_AN_ID = re.compile(r"/v1/(?:sandboxes|operations|snapshots)/([^/]+)(.*)", re.DOTALL)
# A port's address is in its home's domain.
_STREAMS = re.compile(r"/(files|archive|upload|ports/.*|.*/events)")
_MAX_FORWARDED_BYTES = PART_BYTES - 128 * 1024


class _Create(msgspec.Struct):
    region: str | None = None
    snapshot_id: str | None = None


class Forwarder:
    def __init__(self, api: Any, backend: Backend) -> None:
        self._api = api
        self._backend = backend
        self._peers = backend.peers

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_create = (scope.get("method"), scope["path"]) == ("POST", "/v1/sandboxes")
        home, is_stream = _home_of(scope)
        if not (self._peers.others and (is_create or home in self._peers.others)):
            await self._api(scope, receive, send)
            return
        body, unread = (None, []) if is_stream else await _read(receive)
        if is_create:
            home = _home_of_create(body or b"")
        if home is None or home not in self._peers.others:

            async def again() -> Any:
                return unread.pop(0) if unread else await receive()

            await self._api(scope, again, send)
            return
        try:
            answer = await self._answer(scope, home, body)
        except Exception as error:
            await refuse(scope, send, as_problem(error))
            return
        headers = [
            *answer.headers,
            (wire.HOME_HEADER.lower().encode(), f"{home} {self._peers.urls[home]}".encode()),
        ]
        await respond(scope, send, answer.status, headers, answer.body)

    async def _answer(self, scope: Any, home: str, body: bytes | None) -> remote.Answer:
        key = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1").partition(" ")[2]
        # Its home checks again. This only keeps strangers off the link.
        if not await tenants.authenticate(self._backend.store, key.strip()):
            raise Refusal(Code.UNAUTHORIZED, "this API key is unknown or revoked")
        if body is None:
            location = self._peers.urls[home].encode() + target_of(scope)
            return remote.Answer(307, [(b"location", location)], b"")
        request = remote.Request(scope["method"], target_of(scope), scope["headers"], body)
        return await remote.send(self._peers, home, request)


def _home_of(scope: Any) -> tuple[str | None, bool]:
    """Also whether the request or its answer is a stream."""
    accepted = dict(scope["headers"]).get(b"accept", b"")
    is_stream = scope["type"] != "http" or EVENT_STREAM.encode() in accepted
    if found := _OF_AN_ID.fullmatch(scope["path"]):
        return region_of(found[1], *_KINDS), is_stream or bool(_STREAMS.fullmatch(found[2]))
    if scope["path"] in ("/v1/events", "/v1/snapshots"):
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        named = query.get("sandbox_id") or query.get("operation_id", "")
        return region_of(named, *_KINDS), is_stream
    return None, False


def _home_of_create(body: bytes) -> str | None:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        create = msgspec.json.decode(body, type=_Create)
        return create.region or region_of(create.snapshot_id or "", Kind.SNAPSHOT)
    return None


async def _read(receive: Any) -> tuple[bytes | None, list[Any]]:
    """The body, unless it is too large or cut off, and the messages that were taken for it."""
    messages, size_bytes = [], 0
    while size_bytes <= _MAX_FORWARDED_BYTES:
        messages.append(message := await receive())
        size_bytes += len(message.get("body", b""))
        if not message.get("more_body"):
            is_whole = message["type"] == "http.request" and size_bytes <= _MAX_FORWARDED_BYTES
            body = b"".join(each.get("body", b"") for each in messages) if is_whole else None
            return body, messages
    return None, messages
