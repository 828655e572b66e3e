"""Routes requests for sandboxes' ports by their Host header, authorizes them and proxies them."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from sandlot_api.http import problems, scopes
from sandlot_api.http.asgi import ErrorResponse, refuse
from sandlot_api.http.caller import PORTS_DOMAIN, Backend, Caller
from sandlot_api.http.open_requests import open_request_of
from sandlot_api.ports import hostnames, http, websocket
from sandlot_api.ports.headers import KEY_HEADER, HeaderRewriter
from sandlot_api.ports.hostnames import PortName
from sandlot_api.ports.tunnel import tunnel_to
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import links, tenants
from sandlot_shared.store.projections import sandboxes


class PortProxy:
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
        domain = scope.get(PORTS_DOMAIN, self._backend.ports_domain)
        return hostnames.parse(host.decode("latin-1"), domain)

    async def serve(
        self,
        scope: Any,
        receive: Any,
        send: Any,
        name: PortName,
        *,
        admission: tenants.Admission | None = None,
        needs_listing: bool = False,
        render_error: Callable[[Exception], ErrorResponse] | None = None,
    ) -> None:
        """Proxies one request.

        `admission` is given if the request has a token that was checked already. With
        `needs_listing`, the port is public only if the sandbox lists its number, and not through
        `EVERY_PORT`.
        """
        headers, has_begun = dict(scope["headers"]), False

        async def send_and_track(message: dict[str, Any]) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        scheme = b"https" if scope["scheme"] in ("https", "wss") else b"http"
        origin = scheme + b"://" + headers.get(b"host", b"")
        relay = http.relay if scope["type"] == "http" else websocket.relay
        try:
            sandbox, link = await self._load(name), None
            numbers = {name.port} if needs_listing else {name.port, wire.EVERY_PORT}
            if not (admission or numbers & set(sandbox.spec.public_ports)):
                admission, link = await self._admit(sandbox, name, headers.get(KEY_HEADER, b""))
            caller = Caller(self._backend, sandbox.tenant_id, request=open_request_of(scope))
            if admission:
                self._backend.key_watcher.watch(
                    caller.request, admission, link.id if link else None
                )
                scopes.require(admission, "use")
                caller.key_id = admission.key_id
            allowance_s = (link.expires_at - datetime.now(UTC)).total_seconds() if link else None
            caller.request.admit(self._backend.visitor_loads[sandbox.tenant_id])
            caller.request.cancel_on_hangup()
            rewriter = HeaderRewriter(origin, name.port, sandbox.spec.port_host)
            async with asyncio.timeout(allowance_s), tunnel_to(caller, name) as tunnel:
                await relay(scope, receive, send_and_track, tunnel, rewriter)
        except* Exception as errors:
            # If the response has begun, it is too late for an error, and returning drops the
            # connection.
            if not has_begun:
                await refuse(scope, send, (render_error or as_problem)(_first(errors)))

    async def _load(self, name: PortName) -> Sandbox:
        try:
            return await sandboxes.load(self._backend.store, name.sandbox_id)
        except RequestError:
            raise _not_public() from None

    async def _admit(
        self, sandbox: Sandbox, name: PortName, api_key: bytes
    ) -> tuple[tenants.Admission, wire.LinkInfo | None]:
        """Authenticates a request for a private port, by its link or else by its API key."""
        store, admission = self._backend.store, None
        link = await links.find(store, sandbox.id, name.port, name.token) if name.token else None
        if link:
            admission = await tenants.identify_by_id(store, link.key_id)
        elif key := api_key.decode("latin-1").strip():
            admission = await tenants.identify(store, key)
        if admission is None or admission.tenant_id != sandbox.tenant_id:
            raise _not_public()
        return admission, link


def _not_public() -> RequestError:
    remedy = "use a link that is not expired or revoked, or send the header X-Sandlot-Key"
    return RequestError(Code.PERMISSION_DENIED, f"there is no such public port; {remedy}")


def _first(error: Exception) -> Exception:
    if isinstance(error, ExceptionGroup):
        return _first(error.exceptions[0])
    return _not_public() if isinstance(error, TimeoutError) else error


def as_problem(error: Exception) -> ErrorResponse:
    """Renders an error. To a visitor, a sandbox that is not running is an unreachable server."""
    if isinstance(error, RequestError) and error.code == Code.WRONG_STATE:
        error = RequestError(Code.PORT_UNREACHABLE, error.message)
    problem = problems.problem_of(error)
    return problem.status, problems.MEDIA_TYPE, problem
