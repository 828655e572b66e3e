"""A sandbox's tokens. Each is derived from its id, so none is stored and no fork copies one."""

import asyncio
import base64
import hashlib
import hmac
import time
from typing import Literal

from sandlot_api.caller import Backend, Caller, HttpRequest, backend_of
from sandlot_api.e2b.errors import E2bError, NotRunning
from sandlot_shared import keys
from sandlot_shared.errors import Refusal
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import sandboxes

Purpose = Literal["access", "traffic", "upload"]

# Anyone can ask for a search, so all of them together get one thread, and a short queue.
_searching = asyncio.Lock()
_queue = asyncio.Semaphore(256)


def issue(backend: Backend, purpose: Purpose, subject: str) -> str:
    signature = keys.derive(backend.encryption_key, f"e2b-{purpose}:{subject}")
    return f"{subject}.{signature[:20].hex()}"


def subject_of(backend: Backend, purpose: Purpose, token: str) -> str | None:
    subject = token.rpartition(".")[0]
    genuine = issue(backend, purpose, subject)
    return subject if hmac.compare_digest(token.encode(), genuine.encode()) else None


async def admit(request: HttpRequest) -> None:
    """To the sandbox whose access token the request bears, or whose token has signed its URL."""
    backend, token = backend_of(request), request.headers.get("x-access-token", "")
    if not token and request.scope["path"] == "/files" and "signature" in request.query_params:
        sandbox_id = await _signer(request)
    elif not (sandbox_id := subject_of(backend, "access", token) or ""):
        if claimed := request.headers.get("e2b-sandbox-id") or token.rpartition(".")[0]:
            await _load(backend, claimed)
        raise E2bError(401, "send the sandbox's token as X-Access-Token")
    sandbox = await _load(backend, sandbox_id)
    request.state.caller, request.state.sandbox = Caller(backend, sandbox.tenant_id), sandbox


def sandbox_of(request: HttpRequest) -> Sandbox:
    sandbox: Sandbox = request.state.sandbox
    return sandbox


async def _load(backend: Backend, sandbox_id: str) -> Sandbox:
    try:
        return await sandboxes.load(backend.store, sandbox_id)
    except Refusal:
        raise NotRunning from None


async def _signer(request: HttpRequest) -> str:
    """A signed URL does not name its sandbox, so each one's token is tried."""
    backend, query = backend_of(request), request.query_params
    expiry = query.get("signature_expiration", "")
    if expiry and not (expiry.isascii() and expiry.isdigit() and len(expiry) < 20):
        raise E2bError(400, "signature_expiration must be in seconds since 1970")
    if expiry and int(expiry) < time.time():
        raise E2bError(401, "signature is already expired")
    operation = "read" if request.method == "GET" else "write"
    head = hashlib.sha256(
        f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode()
    )
    tail, signature = f":{expiry}" if expiry else "", query["signature"].encode()

    def has_signed(sandbox_id: str) -> bool:
        (digest := head.copy()).update(f"{issue(backend, 'access', sandbox_id)}{tail}".encode())
        genuine = b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")
        return hmac.compare_digest(genuine, signature)

    if _queue.locked():
        raise E2bError(429, "too many signed URLs are being checked", retry_after_s=1)
    async with _queue, _searching:
        candidates = await sandboxes.callable_ids(backend.store)
        found = await asyncio.to_thread(next, filter(has_signed, candidates), None)
    if found is None:
        raise E2bError(401, "the signature is not that of any sandbox that runs")
    return found
