"""Tells E2B's requests from native ones, which all arrive at one address."""

import re
from typing import Any

from sandlot_api.caller import Backend
from sandlot_api.e2b import app, errors, interpreter, tokens
from sandlot_api.e2b.errors import E2bError
from sandlot_api.ports.front import Explanation, Front, refuse
from sandlot_api.ports.names import PortName

_AGENT_PORT = 49983
_ID, _PORT = b"e2b-sandbox-id", b"e2b-sandbox-port"
_ACCESS_TOKEN, _TRAFFIC_TOKEN = b"x-access-token", b"e2b-traffic-access-token"
_TOKENS: tuple[tuple[tokens.Purpose, bytes], ...] = (
    ("traffic", _TRAFFIC_TOKEN),
    ("access", _ACCESS_TOKEN),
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
        if name and name.port != _AGENT_PORT:
            await self._serve_port(scope, receive, send, name, headers)
        elif scope["type"] == "http" and (name or scope["path"].split("/")[1] in app.ROOTS):
            await self._app(scope | {"path": _TEAM.sub(r"\1", scope["path"])}, receive, send)
        else:
            await self._front(scope, receive, send)

    async def _serve_port(
        self, scope: Any, receive: Any, send: Any, name: PortName, headers: dict[bytes, bytes]
    ) -> None:
        """The interpreter runs any code, so its port is never public."""
        is_interpreter = name.port == interpreter.PORT
        if not (is_interpreter or _TRAFFIC_TOKEN in headers or _ID in headers):
            await self._front(scope, receive, send)
            return
        shown = (
            tokens.subject_of(self._backend, purpose, headers.get(header, b"").decode("latin-1"))
            for purpose, header in _TOKENS
        )
        is_admitted = name.sandbox_id in shown
        # By headers, a port is on the API's own origin, where no page of a guest may be.
        if not is_admitted and (is_interpreter or self._front.name_of(scope) is None):
            refusal = E2bError(403, "send the sandbox's token as E2B-Traffic-Access-Token")
            await refuse(scope, send, _explain(refusal))
            return
        ours = {_ID, _PORT, _TRAFFIC_TOKEN, *([_ACCESS_TOKEN] * is_interpreter)}
        passed = [each for each in scope["headers"] if each[0] not in ours]
        try:
            if is_interpreter:
                passed.append(await interpreter.variables_header(self._backend, name.sandbox_id))
        except Exception as error:
            await refuse(scope, send, _explain(error))
            return
        scope = scope | {"headers": passed}
        await self._front.serve(
            scope, receive, send, name, is_admitted=is_admitted, explain=_explain
        )


def _named_by(headers: dict[bytes, bytes]) -> PortName | None:
    """The agent's port is left to the path, since one client sends it to the control plane too."""
    port = headers.get(_PORT, b"")
    if _ID in headers and re.fullmatch(rb"[0-9]{1,5}", port) and int(port) != _AGENT_PORT:
        return PortName(int(port), headers[_ID].decode("latin-1")) if int(port) < 2**16 else None
    return None


def _explain(error: Exception) -> Explanation:
    failure = errors.translated_inside(error)
    return failure.status, "application/json", failure.body
