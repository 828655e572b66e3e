"""Tells requests for a port from those for the API, by their Host, and admits them."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from sandlot_api import problems
from sandlot_api.asgi import Explanation, refuse
from sandlot_api.caller import Backend, Caller
from sandlot_api.ports import http, names, websocket
from sandlot_api.ports.headers import KEY_HEADER, Translation
from sandlot_api.ports.names import PortName
from sandlot_api.ports.tunnel import tunnel_to
from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import sandboxes, tenants


class Front:
    def __init__(self, api: Any, backend: Backend) -> None:
        self._api = api
        self._backend = backend

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if (name := self.name_of(scope)) is None:
            await self._api(scope, receive, send)
        else:
            await self.serve(scope, receive, send, name)

    def name_of(self, scope: Any) -> PortName | None:
        host = dict(scope["headers"]).get(b"host", b"")
        return names.parse(host.decode("latin-1"), self._backend.ports_domain)

    async def serve(
        self,
        scope: Any,
        receive: Any,
        send: Any,
        name: PortName,
        *,
        is_admitted: bool = False,
        needs_listing: bool = False,
        explain: Callable[[Exception], Explanation] | None = None,
    ) -> None:
        """With `needs_listing`, the port is public only by its own number."""
        headers, has_begun = dict(scope["headers"]), False

        async def send_and_note(message: dict[str, Any]) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        scheme = b"https" if scope["scheme"] in ("https", "wss") else b"http"
        origin = scheme + b"://" + headers.get(b"host", b"")
        relay = http.relay if scope["type"] == "http" else websocket.relay
        try:
            sandbox, allowance_s = await self._load(name), None
            numbers = {name.port} if needs_listing else {name.port, wire.EVERY_PORT}
            if not (is_admitted or numbers & set(sandbox.spec.public_ports)):
                allowance_s = await self._admit(sandbox, name, headers.get(KEY_HEADER, b""))
            caller = Caller(self._backend, sandbox.tenant_id)
            translation = Translation(origin, name.port, sandbox.spec.port_host)
            async with asyncio.timeout(allowance_s), tunnel_to(caller, name) as tunnel:
                await relay(scope, receive, send_and_note, tunnel, translation)
        except* Exception as errors:
            # Once the answer has begun, returning drops the connection.
            if not has_begun:
                await refuse(scope, send, (explain or as_problem)(_first(errors)))

    async def _load(self, name: PortName) -> Sandbox:
        try:
            return await sandboxes.load(self._backend.store, name.sandbox_id)
        except Refusal:
            raise _private() from None

    async def _admit(self, sandbox: Sandbox, name: PortName, api_key: bytes) -> float | None:
        """Returns how long a link has left."""
        backend = self._backend
        if (left_s := (names.expiry_of(backend.encryption_key, name) or 0) - time.time()) > 0:
            return left_s
        key = api_key.decode("latin-1").strip()
        if key and await tenants.authenticate(backend.store, key) == sandbox.tenant_id:
            return None
        raise _private()


def _private() -> Refusal:
    remedy = "use a link that has not expired, or send the header X-Sandlot-Key"
    return Refusal(Code.PERMISSION_DENIED, f"there is no such public port; {remedy}")


def _first(error: Exception) -> Exception:
    if isinstance(error, ExceptionGroup):
        return _first(error.exceptions[0])
    return _private() if isinstance(error, TimeoutError) else error


def as_problem(error: Exception) -> Explanation:
    """To a visitor, a sandbox that does not run is a server that does not answer."""
    if isinstance(error, Refusal) and error.code == Code.WRONG_STATE:
        error = Refusal(Code.PORT_UNREACHABLE, error.message)
    problem = problems.problem_of(error)
    return problem.status, problems.MEDIA_TYPE, problem
