"""Who is calling, and what the routes work with."""

import asyncio
import hmac
import time
from collections import defaultdict
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from typing import Any

import msgspec
from litestar import Request
from litestar.connection import ASGIConnection

from sandlot_api.fleet import Fleet
from sandlot_api.notices import Notices
from sandlot_api.regions.peers import Peers
from sandlot_shared import keys
from sandlot_shared.buckets import TokenBucket
from sandlot_shared.bus.connection import Bus
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.ids import Kind, is_id
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.store import Store, sandboxes, tenants
from sandlot_shared.store.idempotency import Claim

HttpRequest = Request[Any, Any, Any]
AnyRequest = ASGIConnection[Any, Any, Any, Any]

# A request's body can come long after its headers, and the sandbox may have changed by then.
_FIRST_LOOK_LASTS_S = 0.05


@dataclass(frozen=True)
class Backend:
    store: Store
    bus: Bus
    notices: Notices
    fleet: Fleet
    encryption_key: bytes
    ports_domain: str
    peers: Peers
    webhook_ranges: list[IPv4Network]
    allowances: dict[str, tuple[float, TokenBucket]] = field(default_factory=dict)
    usage_turns: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )
    usage_reports: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


@dataclass
class Caller:
    backend: Backend
    tenant_id: str
    admission: tenants.Admission | None = None
    admitted_at: float = field(default_factory=time.monotonic)

    @property
    def store(self) -> Store:
        return self.backend.store

    async def sandbox(self, reference: str) -> Sandbox:
        return await sandboxes.resolve(self.store, self.tenant_id, reference)

    async def first_look(self, reference: str) -> tuple[Sandbox, str | None]:
        """Once, the sandbox and its worker's address as they were read with the key.

        Not for a route that has changed or begun to watch the sandbox since.
        """
        admission, self.admission = self.admission, None
        is_fresh = time.monotonic() < self.admitted_at + _FIRST_LOOK_LASTS_S
        if admission and admission.sandbox and admission.sandbox.id == reference and is_fresh:
            return admission.sandbox, admission.worker_address
        return await self.sandbox(reference), None

    def claim(self, idempotency_key: str | None, *request: object) -> Claim | None:
        if idempotency_key is None:
            return None
        return Claim(self.tenant_id, idempotency_key, self.fingerprint(*request))

    def fingerprint(self, *request: object) -> str:
        """Keyed, since a request can hold a secret that is short enough to guess from a hash."""
        key = keys.derive(self.backend.encryption_key, "fingerprint")
        return hmac.digest(key, msgspec.json.encode(request, order="sorted"), "sha256").hex()


def backend_of(request: AnyRequest) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def authenticate(request: AnyRequest) -> None:
    """Runs before a route's parameters and body are read."""
    await admit_key(request, key_of(request))


def key_of(request: AnyRequest) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Refusal(Code.UNAUTHORIZED, "send an API key as Authorization: Bearer KEY")
    return key.strip()


async def admit_key(request: AnyRequest, key: str) -> None:
    backend = backend_of(request)
    named = request.path_params.get("sandbox", "")
    sandbox_id = named if is_id(named, Kind.SANDBOX) else None
    if (admission := await tenants.identify(backend.store, key.strip(), sandbox_id)) is None:
        raise Refusal(Code.UNAUTHORIZED, "this API key is unknown or revoked")
    # A stream is checked again as it goes, and counts once.
    if admission.requests_per_s and "caller" not in request.state:
        _count_request(backend, admission.tenant_id, admission.requests_per_s)
    request.state.caller = Caller(backend, admission.tenant_id, admission)


def _count_request(backend: Backend, tenant_id: str, per_s: float) -> None:
    if (known := backend.allowances.get(tenant_id)) is None or known[0] != per_s:
        known = backend.allowances[tenant_id] = per_s, TokenBucket(per_s, max(2 * per_s, 1))
    if not known[1].take():
        raise Refusal(Code.RATE_LIMITED, f"the tenant's limit is {per_s:g} requests a second")


def caller_of(request: AnyRequest) -> Caller:
    caller: Caller = request.state.caller
    return caller


def ports_domain_for(request: AnyRequest) -> str:
    """With the port by which the caller has reached the API."""
    _, colon, port = request.headers.get("host", "").rpartition("]")[2].partition(":")
    return f"{backend_of(request).ports_domain}{colon}{port}"
