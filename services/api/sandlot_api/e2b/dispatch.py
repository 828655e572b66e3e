"""Dispatches between E2B's requests and native ones, which arrive at the same address."""

import re
from typing import Any

from sandlot_api.e2b import app, errors, interpreter, tokens
from sandlot_api.e2b.errors import E2bError
from sandlot_api.e2b.interpreter import routes as interpreter_routes
from sandlot_api.http.asgi import ErrorResponse, refuse
from sandlot_api.http.caller import Backend, Caller
from sandlot_api.ports.headers import KEY_HEADER
from sandlot_api.ports.hostnames import PortName
from sandlot_api.ports.proxy import PortProxy

_AGENT_PORT = 49983
_ID, _PORT = b"e2b-sandbox-id", b"e2b-sandbox-port"
_ACCESS_TOKEN, _TRAFFIC_TOKEN = b"x-access-token", b"e2b-traffic-access-token"
_TOKENS: tuple[tuple[tokens.Purpose, bytes], ...] = (
    ("traffic", _TRAFFIC_TOKEN),
    ("access", _ACCESS_TOKEN),
)
_ALLOWED_HEADERS = (b"content-type", b"content-length", b"content-encoding")
_RESTRICTING_HEADERS = (
    (b"cache-control", b"no-store"),
    (b"content-security-policy", b"sandbox"),
    (b"x-content-type-options", b"nosniff"),
)
# Strips the team from `team/name`, because one client sends the slash unencoded.
_TEAM = re.compile(
    r"^((?:/v2)?/templates(?:/aliases)?/)(?!uploads/|aliases/)[^/]+/"
    r"(?!(?:tags|builds|files)(?:/|$))"
)


class E2bDispatcher:
    def __init__(self, proxy: PortProxy, backend: Backend) -> None:
        self._proxy = proxy
        self._backend = backend
        self._app: Any = app.create_app(backend)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        host = self._proxy.name_of(scope)
        if name := port_of(headers, host):
            await self._serve_port(scope, receive, send, name, headers)
        elif scope["type"] == "http" and (host or scope["path"].split("/")[1] in app.ROOTS):
            await self._app(scope | {"path": _TEAM.sub(r"\1", scope["path"])}, receive, send)
        else:
            await self._proxy(scope, receive, send)

    async def _serve_port(
        self, scope: Any, receive: Any, send: Any, name: PortName, headers: dict[bytes, bytes]
    ) -> None:
        ours = {
            header: grant
            for purpose, header in _TOKENS
            if (token := headers.get(header, b"").decode("latin-1"))
            and (grant := tokens.verify(self._backend, purpose, token))
            and grant.subject == name.sandbox_id
        }
        is_by_headers = self._proxy.name_of(scope) is None
        # The interpreter runs arbitrary code, so making all ports public does not include it.
        is_interpreter = name.port == interpreter.PORT
        if not ours and not is_by_headers:
            await self._proxy.serve(scope, receive, send, name, needs_listing=is_interpreter)
            return
        passed = [each for each in scope["headers"] if each[0] not in {_ID, _PORT, *ours}]
        try:
            if not ours:
                raise E2bError(403, "send the sandbox's token as E2B-Traffic-Access-Token")
            grant = next(iter(ours.values()))
            admission = await tokens.admission_of(self._backend, grant)
            caller = Caller(self._backend, admission.tenant_id, key_id=admission.key_id)
            is_translated = is_interpreter and not await interpreter.has_own_server(caller, name)
            if is_interpreter and not is_translated:
                passed.append(await interpreter.variables_header(self._backend, name.sandbox_id))
        except Exception as error:
            await refuse(scope, send, _as_e2b_error(error))
            return
        if is_translated and scope["type"] == "http":
            # A client sends only the traffic token to some of the interpreter's routes.
            passed.append((_ACCESS_TOKEN, tokens.issue(self._backend, "access", grant).encode()))
            path = interpreter_routes.PREFIX + scope["path"]
            await self._app(scope | {"headers": passed, "path": path}, receive, send)
            return
        scope, send = scope | {"headers": passed}, _restricted(send) if is_by_headers else send
        await self._proxy.serve(
            scope, receive, send, name, admission=admission, render_error=_as_e2b_error
        )


def port_of(headers: dict[bytes, bytes], host: PortName | None) -> PortName | None:
    """The sandbox's own server that a request is for. E2B's agent is not one: the api plays it."""
    name = host or _named_by(headers)
    return (
        name if name and (name.port != _AGENT_PORT or name.token or KEY_HEADER in headers) else None
    )


def _restricted(send: Any) -> Any:
    """Keeps browsers from running, and caches from storing, a guest's response on our origin."""

    async def send_restricted(message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            kept = [each for each in message["headers"] if each[0] in _ALLOWED_HEADERS]
            message = message | {"headers": [*kept, *_RESTRICTING_HEADERS]}
        await send(message)

    return send_restricted


def _named_by(headers: dict[bytes, bytes]) -> PortName | None:
    """The port that E2B's headers name.

    The agent's port is ignored, because one client also sends it with control plane requests. Those
    are routed by path.
    """
    port = headers.get(_PORT, b"")
    if _ID in headers and re.fullmatch(rb"[0-9]{1,5}", port) and int(port) != _AGENT_PORT:
        return PortName(int(port), headers[_ID].decode("latin-1")) if int(port) < 2**16 else None
    return None


def _as_e2b_error(error: Exception) -> ErrorResponse:
    failure = errors.translated_inside(error)
    return failure.status, "application/json", failure.body
