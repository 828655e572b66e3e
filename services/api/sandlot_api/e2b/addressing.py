"""Tells which sandbox one of E2B's requests is for, so that its region can serve it."""

import re
from functools import partial
from typing import Any

import msgspec

from sandlot_api.e2b import app, errors, tokens
from sandlot_api.e2b.dispatch import port_of
from sandlot_api.http.asgi import ErrorResponse
from sandlot_api.http.caller import Backend
from sandlot_api.ports.hostnames import PortName
from sandlot_api.regions import addressing
from sandlot_api.regions.addressing import Address, Wishes, header
from sandlot_api.regions.peers import Unreachable
from sandlot_api.regions.remote import VIA
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.store.state import token_holders

_TOPIC = "token_holders"
# E2B's clients delete a snapshot as a template.
_OF_AN_ID = re.compile(r"(?:/v2)?/(?:sandboxes|templates|volumes)/([^/:]+).*", re.DOTALL)
_CREATES = ("/sandboxes", "/v2/sandboxes")
_INSIDE = ("health", "files", "process.Process", "filesystem.Filesystem", "interpreter")


class _Create(msgspec.Struct):
    template_id: str = msgspec.field(default="", name="templateID")


class Addresser:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._peers = backend, backend.peers
        self._peers.handlers[_TOPIC] = self._list_holders

    async def __call__(self, scope: Any, host: PortName | None) -> Address:
        """The address of any request. `host` is the port that its Host header names."""
        path = scope["path"]
        root = path.partition("/")[2].partition("/")[0]
        if port := port_of(dict(scope["headers"]), host):
            return Address(
                (port.sandbox_id,), render_error=addressing.as_problem if host else _error
            )
        if root in _INSIDE:
            token = header(scope, b"x-access-token")
            named = (token.partition(".")[0], header(scope, b"e2b-sandbox-id"))
            references = tuple(filter(None, (*named, host and host.sandbox_id)))
            if path == "/files" and not (references or VIA in scope):
                return await self._of_signed_url(scope)
            return Address(references, render_error=_error)
        if root == "volumecontent":
            return Address(tuple(path.split("/")[2:3]), render_error=_error)
        if root not in app.ROOTS:
            return Address() if host else addressing.native(scope)
        key = header(scope, b"x-api-key")
        if scope.get("method") == "POST" and path.rstrip("/") in _CREATES:
            return Address((), key, wishes_of=_wishes_of, render_error=_error)
        found = _OF_AN_ID.fullmatch(path)
        reference = found[1] if found else addressing.query(scope).get("sandboxID", "")
        return Address((reference,), key, render_error=_error)

    async def _of_signed_url(self, scope: Any) -> Address:
        """It names no sandbox. Each region lists its candidates, and the signature is checked here.

        The URL's path so reaches no region but the owner.
        """
        query, failure = addressing.query(scope), None
        for region in (self._peers.region, *self._peers.others) if "signature" in query else ():
            holders = partial(self._holders_in, region)
            try:
                grant = await tokens.find_signer(self._backend, scope["method"], query, holders)
            except Exception as error:
                failure = error
                continue
            if grant:
                return Address((grant.subject,), render_error=_error)
        return Address(render_error=_error, refusal=failure)

    async def _holders_in(self, region: str) -> list[tuple[str, str]]:
        if region in self._peers.silent:
            raise Unreachable(region)
        answer = await self._peers.ask(region, _TOPIC, self._peers.region.encode())
        return msgspec.msgpack.decode(answer, type=list[tuple[str, str]])

    async def _list_holders(self, asker: bytes) -> bytes:
        through = None if asker.decode() == self._peers.region else asker.decode()
        holders = await token_holders.possible_signers(self._backend.store, through)
        return msgspec.msgpack.encode(holders)


def _wishes_of(body: bytes) -> Wishes:
    name = addressing.peek(body, _Create).template_id.rpartition("/")[2].partition(":")[0]
    return Wishes(snapshot_id=name if is_id(name, Kind.SNAPSHOT) else None)


def _error(error: Exception) -> ErrorResponse:
    failure = errors.translated(error)
    return failure.status, "application/json", failure.body
