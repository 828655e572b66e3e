"""Forwards a request to the region that owns its resource. A stream is redirected there instead."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from sandlot_api.http import inputs
from sandlot_api.http.asgi import refuse, respond, target_of
from sandlot_api.http.caller import Backend
from sandlot_api.http.open_requests import open_request_of
from sandlot_api.http.sse import MEDIA_TYPE as EVENT_STREAM
from sandlot_api.ports.proxy import as_problem
from sandlot_api.regions import remote
from sandlot_api.regions.peers import PART_BYTES
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import tenants

_KINDS = (Kind.SANDBOX, Kind.OPERATION, Kind.SNAPSHOT, Kind.TEMPLATE)
_OF_AN_ID = re.compile(r"/v1/(?:sandboxes|operations|snapshots)/([^/]+)(.*)", re.DOTALL)
# Keys are managed in their tenant's home region.
_OF_KEYS = re.compile(r"/v1/keys(/.*)?", re.DOTALL)
# These paths are redirected. Ports are among them, because a port's URL is in its home region's
# domain.
_STREAMS = re.compile(r"/(files|archive|upload|ports/.*|.*/events)")
# A list that is filtered by an id is answered by that id's region.
_FILTERED_LISTS = ("/v1/events", "/v1/operations", "/v1/snapshots")
_ID_FILTERS = ("sandbox_id", "target_id", "operation_id")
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
        if self._peers.others and _OF_KEYS.fullmatch(scope["path"]):
            try:
                home = region_of((await self._identify(scope)).tenant_id, Kind.TENANT)
            except Exception as error:
                await refuse(scope, send, as_problem(error))
                return
        if not (self._peers.others and (is_create or home in self._peers.others)):
            await self._api(scope, receive, send)
            return
        try:
            body, unread = (None, []) if is_stream else await _read(receive)
        except RequestError as refusal:
            await refuse(scope, send, as_problem(refusal))
            return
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

    async def _identify(self, scope: Any) -> tenants.Admission:
        key = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1").partition(" ")[2]
        if (admission := await tenants.identify(self._backend.store, key.strip())) is None:
            raise tenants.key_refused()
        return admission

    async def _answer(self, scope: Any, home: str, body: bytes | None) -> remote.Answer:
        # The home region authenticates again, and checks the route's scope. This check only keeps
        # unknown callers off the link between regions.
        admission = await self._identify(scope)
        if body is None:
            location = self._peers.urls[home].encode() + target_of(scope)
            return remote.Answer(307, [(b"location", location)], b"")
        request = remote.Request(scope["method"], target_of(scope), scope["headers"], body)
        opened = open_request_of(scope)
        self._backend.key_watcher.watch(opened, admission)
        opened.admit(self._backend.loads[admission.tenant_id])
        opened.buffer(len(body))
        async with opened.while_connected():
            return await remote.send(self._peers, home, request)


def _home_of(scope: Any) -> tuple[str | None, bool]:
    """The region that owns the resource, and whether the request or its answer is a stream."""
    accepted = dict(scope["headers"]).get(b"accept", b"")
    is_stream = scope["type"] != "http" or EVENT_STREAM.encode() in accepted
    if found := _OF_AN_ID.fullmatch(scope["path"]):
        return region_of(found[1], *_KINDS), is_stream or bool(_STREAMS.fullmatch(found[2]))
    if scope["path"] in _FILTERED_LISTS:
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        homes = (region_of(query.get(name, ""), *_KINDS) for name in _ID_FILTERS)
        return next(filter(None, homes), None), is_stream
    return None, False


def _home_of_create(body: bytes) -> str | None:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        create = msgspec.json.decode(body, type=_Create)
        return create.region or region_of(create.snapshot_id or "", Kind.SNAPSHOT)
    return None


async def _read(receive: Any) -> tuple[bytes | None, list[Any]]:
    """Reads the body, or gives None if it is too large or cut off.

    Also returns the ASGI messages that were consumed, so that they can be replayed.
    """
    messages: list[Any] = []

    async def chunks() -> AsyncIterator[bytes]:
        while not messages or messages[-1].get("more_body"):
            messages.append(await receive())
            yield messages[-1].get("body", b"")

    body = bytearray()
    async for chunk in inputs.with_min_rate(chunks()):
        body += chunk
        if len(body) > _MAX_FORWARDED_BYTES:
            return None, messages
    return bytes(body) if messages[-1]["type"] == "http.request" else None, messages
