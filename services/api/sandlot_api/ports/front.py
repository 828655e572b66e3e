"""Tells requests for a port from those for the API, by their Host, and admits them."""

import asyncio
import time
from typing import Any

import msgspec

from sandlot_api import problems
from sandlot_api.caller import Backend, Caller
from sandlot_api.ports import http, names, websocket
from sandlot_api.ports.headers import KEY_HEADER, Translation
from sandlot_api.ports.names import PortName
from sandlot_api.ports.tunnel import tunnel_to
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store import sandboxes, tenants


class Front:
    def __init__(self, api: Any, backend: Backend) -> None:
        self._api = api
        self._backend = backend

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"")
        if (name := names.parse(host.decode("latin-1"), self._backend.ports_domain)) is None:
            await self._api(scope, receive, send)
            return
        has_begun = False

        async def send_and_note(message: dict[str, Any]) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        scheme = b"https" if scope["scheme"] in ("https", "wss") else b"http"
        translation = Translation(scheme + b"://" + host, name.port)
        relay = http.relay if scope["type"] == "http" else websocket.relay
        try:
            caller, allowance_s = await self._admit(name, headers.get(KEY_HEADER, b""))
            async with asyncio.timeout(allowance_s), tunnel_to(caller, name) as tunnel:
                await relay(scope, receive, send_and_note, tunnel, translation)
        except* Exception as errors:
            # Once the answer has begun, returning drops the connection.
            if not has_begun:
                await _refuse(scope, send, _first(errors))

    async def _admit(self, name: PortName, api_key: bytes) -> tuple[Caller, float | None]:
        """Also returns how long a link has left."""
        backend = self._backend
        try:
            sandbox = await sandboxes.load(backend.store, name.sandbox_id)
        except Refusal:
            raise _private() from None
        caller = Caller(backend, sandbox.tenant_id)
        if name.port in sandbox.spec.public_ports:
            return caller, None
        if (left_s := (names.expiry_of(backend.encryption_key, name) or 0) - time.time()) > 0:
            return caller, left_s
        key = api_key.decode("latin-1").strip()
        if key and await tenants.authenticate(backend.store, key) == sandbox.tenant_id:
            return caller, None
        raise _private()


def _private() -> Refusal:
    remedy = "use a link that has not expired, or send the header X-Sandlot-Key"
    return Refusal(Code.UNAUTHORIZED, f"there is no such public port; {remedy}")


def _first(error: Exception) -> Exception:
    if isinstance(error, ExceptionGroup):
        return _first(error.exceptions[0])
    return _private() if isinstance(error, TimeoutError) else error


async def _refuse(scope: Any, send: Any, error: Exception) -> None:
    problem = problems.problem_of(error)
    body = msgspec.json.encode(problem)
    headers = [
        (b"content-type", problems.MEDIA_TYPE.encode()),
        (b"content-length", b"%d" % len(body)),
    ]
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    await send({"type": f"{kind}.start", "status": problem.status, "headers": headers})
    await send({"type": f"{kind}.body", "body": body})
