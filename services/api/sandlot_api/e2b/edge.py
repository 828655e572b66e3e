"""Tells E2B's requests from native ones, which all arrive at one address."""

import re
from typing import Any

from sandlot_api.asgi import Explanation, refuse
from sandlot_api.caller import Backend
from sandlot_api.e2b import app, errors, interpreter, tokens
from sandlot_api.e2b.errors import E2bError
from sandlot_api.ports.front import Front
from sandlot_api.ports.headers import KEY_HEADER
from sandlot_api.ports.names import PortName

_AGENT_PORT = 49983
_ID, _PORT = b"e2b-sandbox-id", b"e2b-sandbox-port"
_ACCESS_TOKEN, _TRAFFIC_TOKEN = b"x-access-token", b"e2b-traffic-access-token"
_TOKENS: tuple[tuple[tokens.Purpose, bytes], ...] = (
    ("traffic", _TRAFFIC_TOKEN),
    ("access", _ACCESS_TOKEN),
)
_HARMLESS_HEADERS = (b"content-type", b"content-length", b"content-encoding")
_DEFUSING_HEADERS = (
    (b"cache-control", b"no-store"),
    (b"content-security-policy", b"sandbox"),
    (b"x-content-type-options", b"nosniff"),
)
# One client sends a name's team without encoding the slash.
_TEAM = re.compile(
    r"^((?:/v2)?/templates(?:/aliases)?/)(?!uploads/|aliases/)[^/]+/"
    r"(?!(?:tags|builds|files)(?:/|$))"
)


class Edge:
    def __init__(self, front: Front, backend: Backend) -> None:
        self._front = front
        self._backend = backend
        self._app: Any = app.create_app(backend)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        name = self._front.name_of(scope) or _named_by(headers)
        if name and (name.port != _AGENT_PORT or name.token or KEY_HEADER in headers):
            await self._serve_port(scope, receive, send, name, headers)
        elif scope["type"] == "http" and (name or scope["path"].split("/")[1] in app.ROOTS):
            await self._app(scope | {"path": _TEAM.sub(r"\1", scope["path"])}, receive, send)
        else:
            await self._front(scope, receive, send)

    async def _serve_port(
        self, scope: Any, receive: Any, send: Any, name: PortName, headers: dict[bytes, bytes]
    ) -> None:
        ours = {
            header
            for purpose, header in _TOKENS
            if tokens.subject_of(self._backend, purpose, headers.get(header, b"").decode("latin-1"))
            == name.sandbox_id
        }
        is_by_headers = self._front.name_of(scope) is None
        # The interpreter runs any code, so it is not public with all other ports.
        is_interpreter = name.port == interpreter.PORT
        if not ours and not is_by_headers:
            await self._front.serve(scope, receive, send, name, needs_listing=is_interpreter)
            return
        passed = [each for each in scope["headers"] if each[0] not in {_ID, _PORT, *ours}]
        try:
            if not ours:
                raise E2bError(403, "send the sandbox's token as E2B-Traffic-Access-Token")
            if is_interpreter:
                passed.append(await interpreter.variables_header(self._backend, name.sandbox_id))
        except Exception as error:
            await refuse(scope, send, _explain(error))
            return
        scope, send = scope | {"headers": passed}, _defused(send) if is_by_headers else send
        await self._front.serve(scope, receive, send, name, is_admitted=True, explain=_explain)


def _defused(send: Any) -> Any:
    """This answer is a guest's, on the API's own origin: no cache or browser may keep or run it."""

    async def send_defused(message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            kept = [each for each in message["headers"] if each[0] in _HARMLESS_HEADERS]
            message = message | {"headers": [*kept, *_DEFUSING_HEADERS]}
        await send(message)

    return send_defused


def _named_by(headers: dict[bytes, bytes]) -> PortName | None:
    """The agent's port is left to the path, since one client sends it to the control plane too."""
    port = headers.get(_PORT, b"")
    if _ID in headers and re.fullmatch(rb"[0-9]{1,5}", port) and int(port) != _AGENT_PORT:
        return PortName(int(port), headers[_ID].decode("latin-1")) if int(port) < 2**16 else None
    return None


def _explain(error: Exception) -> Explanation:
    failure = errors.translated_inside(error)
    return failure.status, "application/json", failure.body
