"""The tokens of a sandbox or a volume.

Each is derived from the id of that and of the key that asked for it. So none is stored or copied by
a fork, and it works only while that key does.
"""

import asyncio
import base64
import hashlib
import hmac
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Literal, NamedTuple

from sandlot_api.e2b.errors import E2bError, NotRunning
from sandlot_api.http.caller import Backend, HttpRequest, admit_caller, backend_of, caller_of
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.runtime import keys
from sandlot_shared.store.config import tenants
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state import token_holders

Purpose = Literal["access", "traffic", "upload", "volume"]

# Searching for a URL's signer needs no authentication, so all searches share one thread and a short
# queue.
_searching = asyncio.Lock()
_queue = asyncio.Semaphore(256)


class Grant(NamedTuple):
    """What a token is for, and the key for which it acts."""

    subject: str
    key_id: str


def issue(backend: Backend, purpose: Purpose, grant: Grant) -> str:
    return next(_genuine(backend, purpose, grant))


def verify(backend: Backend, purpose: Purpose, token: str) -> Grant | None:
    """Checks only the signature. `admission_of` checks the key."""
    subject, _, key_id = token.rpartition(".")[0].rpartition(".")
    genuine = _genuine(backend, purpose, grant := Grant(subject, key_id))
    return grant if any(hmac.compare_digest(token.encode(), e.encode()) for e in genuine) else None


def _genuine(backend: Backend, purpose: Purpose, grant: Grant) -> Iterator[str]:
    """The token that all regions accept, and the one from before this region joined any."""
    claim = ".".join(grant)
    for key in filter(None, (backend.peers.token_key, backend.encryption_key)):
        yield f"{claim}.{keys.derive(key, f'e2b-{purpose}:{claim}')[:20].hex()}"


async def admission_of(backend: Backend, grant: Grant) -> tenants.Admission:
    if (admission := await tenants.identify_by_id(backend.store, grant.key_id)) is None:
        raise E2bError(401, "the API key that this was made with is revoked, or has expired")
    return admission


async def admit(request: HttpRequest) -> None:
    """Authenticates a request by its sandbox's access token, or by a URL signed with it."""
    backend, token = backend_of(request), request.headers.get("x-access-token", "")
    grant: Grant | None
    if not token and request.scope["path"] == "/files" and "signature" in request.query_params:
        grant = await _signer(request)
    else:
        grant = verify(backend, "access", token)
    if grant is None:
        if claimed := request.headers.get("e2b-sandbox-id") or token.partition(".")[0]:
            await _load(backend, claimed)
        raise E2bError(401, "send the sandbox's token as X-Access-Token")
    sandbox = await _load(backend, grant.subject)
    admit_caller(request, await admission_of(backend, grant))
    request.state.sandbox = sandbox
    # Each of these requests is a single call into the guest, so it is safe to cancel even though
    # most are POSTs.
    caller_of(request).request.cancel_on_hangup()


def sandbox_of(request: HttpRequest) -> Sandbox:
    sandbox: Sandbox = request.state.sandbox
    return sandbox


async def _load(backend: Backend, sandbox_id: str) -> Sandbox:
    try:
        return await sandboxes.load(backend.store, sandbox_id)
    except RequestError:
        raise NotRunning from None


async def _signer(request: HttpRequest) -> Grant:
    backend = backend_of(request)
    holders = partial(token_holders.possible_signers, backend.store)
    if grant := await find_signer(backend, request.method, request.query_params, holders):
        return grant
    raise E2bError(401, "the signature is not that of any sandbox that runs")


async def find_signer(
    backend: Backend,
    method: str,
    query: Mapping[str, str],
    holders: Callable[[], Awaitable[list[tuple[str, str]]]],
) -> Grant | None:
    """Finds the token that signed a URL.

    The URL does not name it, so each token that was given out is tried.
    """
    expiry = query.get("signature_expiration", "")
    if expiry and not (expiry.isascii() and expiry.isdigit() and len(expiry) < 20):
        raise E2bError(400, "signature_expiration must be in seconds since 1970")
    if expiry and int(expiry) < time.time():
        raise E2bError(401, "signature is already expired")
    operation = "read" if method == "GET" else "write"
    head = hashlib.sha256(
        f"{query.get('path', '')}:{operation}:{query.get('username', '')}:".encode()
    )
    tail, signature = f":{expiry}" if expiry else "", query["signature"].encode()

    def signature_by(token: str) -> bytes:
        (digest := head.copy()).update(f"{token}{tail}".encode())
        return b"v1_" + base64.b64encode(digest.digest()).rstrip(b"=")

    def has_signed(grant: Grant) -> bool:
        genuine = map(signature_by, _genuine(backend, "access", grant))
        return any(hmac.compare_digest(each, signature) for each in genuine)

    if _queue.locked():
        raise E2bError(429, "too many signed URLs are being checked", retry_after_s=1)
    async with _queue, _searching:
        candidates = map(Grant._make, await holders())
        return await asyncio.to_thread(next, filter(has_signed, candidates), None)
