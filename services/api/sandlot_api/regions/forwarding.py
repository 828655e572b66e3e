"""Has each request served by the region that owns its resource, and passes the answer on.

A small call crosses on the bus. A stream, a large body, a port's traffic and E2B's calls cross in
a tunnel.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from sandlot_api.http import inputs
from sandlot_api.http.asgi import refuse, respond, target_of
from sandlot_api.http.caller import PORTS_DOMAIN, Backend, Caller
from sandlot_api.http.open_requests import TenantLoad, open_request_of
from sandlot_api.http.server import tracked
from sandlot_api.ports import hostnames
from sandlot_api.ports.hostnames import PortName
from sandlot_api.regions import remote, tunnel
from sandlot_api.regions.addressing import Address, header
from sandlot_api.regions.create_routing import CreateRouter
from sandlot_api.regions.ownership import after_move, owner_of, owner_of_name
from sandlot_api.regions.peers import Unreachable
from sandlot_api.regions.remote import HOME_HEADER, TERMS_HEADER, VIA
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.config import confinement, tenants

_REGION_HEADER = wire.REGION_HEADER.lower().encode()
# A region that a sandbox has left passes a call on. During a move, two may point at each other.
_MOST_HOPS = 3
_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,63}")
_ADVICE = {401: (b"www-authenticate", "Bearer"), 503: (b"retry-after", "1")}

AddressOf = Callable[[Any, PortName | None], Awaitable[Address]]


class Forwarder:
    def __init__(self, api: Any, backend: Backend, address_of: AddressOf) -> None:
        self._api = api
        self._address_of = address_of
        self._backend = backend
        self._peers = backend.peers

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        # A peer that names no way asks for this region's own answer, as for a part of a list.
        if not self._peers.others or scope.get(VIA) == []:
            await self._api(scope, receive, send)
            return
        domain = scope.get(PORTS_DOMAIN, self._backend.ports_domain)
        host = hostnames.parse(header(scope, b"host"), domain)
        if (scope["type"], scope["path"], host) == ("websocket", tunnel.PATH, None):
            await tunnel.serve(self._peers, tracked(self), scope, receive, send)
            return
        address = await self._address_of(scope, host)
        scope = scope | {PORTS_DOMAIN: domain}
        if address.is_native and VIA not in scope:
            send = _adding(send, _REGION_HEADER, self._peers.region)
        try:
            await self._route(address, scope, receive, send)
        except Exception as error:
            if open_request_of(scope).has_begun_answer:
                raise
            if isinstance(error, Unreachable):
                send = self._naming_home(address, error.region, send)
            response = address.render_error(error)
            if advice := _ADVICE.get(response[0]):
                send = _adding(send, *advice)
            await refuse(scope, send, response)

    async def _route(self, address: Address, scope: Any, receive: Any, send: Any) -> None:
        backend, here = self._backend, self._peers.region
        if address.refusal:
            raise address.refusal
        if address.wishes_of:
            await self._create(address, scope, receive, send)
            return
        references = address.references
        home = await self._owner(address, scope)
        if home not in self._peers.others:
            if address.api_key is None and references and VIA in scope:
                await self._check_way(references[0], scope[VIA])
            await self._api(scope, receive, send)
            return
        if address.api_key is None:
            # The owner counts it against its tenant's limits.
            open_request_of(scope).admit(TenantLoad())
        else:
            caller = await self._admit(address, scope)
            await confinement.require(backend.store, caller.tenant_id, here, home)
            await backend.config_sync.push(home, caller.tenant_id)
        body = None
        if not address.is_stream:
            body, receive = await _read(scope, receive, remote.MAX_BODY_BYTES)
        await self._send_to(address, home, scope, body, receive, send)

    async def _create(self, address: Address, scope: Any, receive: Any, send: Any) -> None:
        if VIA in scope:
            await self._api(scope, receive, send)
            return
        scope["headers"] = [each for each in scope["headers"] if each[0] != TERMS_HEADER]
        caller = await self._admit(address, scope)
        body, from_start = await _read(scope, receive, wire.MAX_BODY_BYTES)
        if body is None:
            await self._api(scope, from_start, send)
            return

        async def deliver(region: str, headers: list[tuple[bytes, bytes]], to: Any) -> None:
            # The routes keep things in the state, and this request may come to them twice.
            own = scope | {"headers": [*scope["headers"], *headers], "state": {**scope["state"]}}
            again = _replaying([{"type": "http.request", "body": body}], receive)
            if region == self._peers.region:
                await self._api(own, again, to)
            else:
                await self._backend.config_sync.push(region, caller.tenant_id)
                is_small = address.is_native and len(body) <= remote.MAX_BODY_BYTES
                await self._send_to(address, region, own, body if is_small else None, again, to)

        names_region = partial(self._pinned_region, address, scope)
        router = CreateRouter(caller, dict(scope["headers"]), deliver)
        assert address.wishes_of
        await router.route(address.wishes_of(body), names_region, send)

    async def _send_to(
        self, address: Address, home: str, scope: Any, body: bytes | None, receive: Any, send: Any
    ) -> None:
        """Without `body`, the request goes through a tunnel."""
        via, opened = [*scope.get(VIA, ()), self._peers.region], open_request_of(scope)
        if len(via) > _MOST_HOPS:
            raise RequestError(Code.UNAVAILABLE, "it is moving between regions; try again")
        send = self._naming_home(address, home, send)
        if body is None:
            opened.cancel_on_hangup()
            await tunnel.relay(self._peers, home, scope | {VIA: via}, receive, send)
            return
        request = remote.Request(scope["method"], target_of(scope), scope["headers"], body, via)
        async with opened.while_connected():
            answer = await remote.send(self._peers, home, request)
        await respond(scope, send, answer.status, answer.headers, answer.body)

    async def _owner(self, address: Address, scope: Any) -> str | None:
        """A call on a sandbox that is being moved waits, and then goes to whoever owns it."""
        backend, reference = self._backend, next(iter(address.references), "")
        if is_id(reference, Kind.SANDBOX) and address.waits_for_move:
            async with open_request_of(scope).while_connected():
                await after_move(backend, reference, None)
        if home := await self._home_of(address.references):
            return home
        pinned = self._pinned_region(address, scope)
        if pinned in self._peers.others or not (
            address.names_sandbox and _NAME.fullmatch(reference)
        ):
            return pinned
        if (admission := await tenants.identify(backend.store, address.api_key or "")) is None:
            return None
        if address.waits_for_move:
            async with open_request_of(scope).while_connected():
                await after_move(backend, reference, admission.tenant_id)
        return await owner_of_name(backend, admission.tenant_id, reference)

    async def _home_of(self, references: tuple[str, ...]) -> str | None:
        for each in references:
            # A long name can look like an id, but of no region that exists.
            if (home := await owner_of(self._backend, each)) in (
                self._peers.region,
                *self._peers.others,
            ):
                return home
        return None

    def _pinned_region(self, address: Address, scope: Any) -> str | None:
        """The region that a client has failed over from, and whose names and lists it means."""
        named = header(scope, _REGION_HEADER)
        if not (named and address.is_native) or VIA in scope:
            return None
        if region := self._peers.region_called(named):
            return region
        why = f"{named} is not a region's name or address; through this one, use whole ids"
        raise RequestError(Code.UNAVAILABLE, why)

    async def _admit(self, address: Address, scope: Any) -> Caller:
        """The owner authenticates again, and checks the route's scope.

        This keeps unknown callers off the links, and ends the request if its key is revoked here.
        """
        backend, opened = self._backend, open_request_of(scope)
        if (admission := await tenants.identify(backend.store, address.api_key or "")) is None:
            raise tenants.key_refused()
        backend.key_watcher.watch(opened, admission)
        opened.admit(backend.loads[admission.tenant_id])
        return Caller(backend, admission.tenant_id, opened, admission.key_id)

    async def _check_way(self, an_id: str, via: list[str]) -> None:
        """Those regions could not tell whose it is, and so whether they may carry the call."""
        store = self._backend.store
        kind = Kind.VOLUME if is_id(an_id, Kind.VOLUME) else Kind.SANDBOX
        found = await store.aggregates[kind].load(store, an_id)
        if found and await confinement.allowed(store, found.tenant_id, via) != via:
            why = f"this {kind.name.lower()} cannot be reached through the region {', '.join(via)}"
            raise RequestError(Code.PERMISSION_DENIED, why)

    def _naming_home(self, address: Address, home: str, send: Any) -> Any:
        if not address.is_native:
            return send
        return _adding(send, HOME_HEADER, f"{home} {self._peers.urls[home]}")


def _adding(send: Any, name: bytes, value: str) -> Any:
    """Gives the answer this header, unless it has it."""

    async def send_with_header(message: dict[str, Any]) -> None:
        if message["type"].endswith("response.start") and name not in dict(message["headers"]):
            message = message | {"headers": [*message["headers"], (name, value.encode())]}
        await send(message)

    return send_with_header


def _replaying(messages: list[Any], receive: Any) -> Any:
    async def again() -> Any:
        return messages.pop(0) if messages else await receive()

    return again


async def _read(scope: Any, receive: Any, most_bytes: int) -> tuple[bytes | None, Any]:
    """Reads the body, or gives None if it is too large or cut off.

    Also returns a `receive` that begins again with what was read.
    """
    messages: list[Any] = []

    async def chunks() -> AsyncIterator[bytes]:
        while not messages or messages[-1].get("more_body"):
            messages.append(await receive())
            yield messages[-1].get("body", b"")

    body = bytearray()
    async for chunk in inputs.with_min_rate(chunks()):
        body += chunk
        open_request_of(scope).buffer(len(chunk))
        if len(body) > most_bytes:
            break
    is_whole = len(body) <= most_bytes and messages[-1]["type"] == "http.request"
    return bytes(body) if is_whole else None, _replaying(messages, receive)
