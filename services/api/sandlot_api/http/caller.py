"""Who is calling, and what the routes work with."""

import asyncio
import hmac
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network
from typing import Any

import msgspec
from litestar import Request
from litestar.connection import ASGIConnection

from sandlot_api.http import scopes
from sandlot_api.http.key_watcher import KeyWatcher
from sandlot_api.http.open_requests import OpenRequest, TenantLoad, TenantLoads, open_request_of
from sandlot_api.regions.config_sync import ConfigSync
from sandlot_api.regions.fence import Fence
from sandlot_api.regions.peers import Peers
from sandlot_api.usecases.event_waiters import EventWaiters
from sandlot_api.usecases.readiness import SchedulerProbe
from sandlot_api.usecases.worker_cache import WorkerCache
from sandlot_shared.bus.connection import Bus
from sandlot_shared.domain.egress.ceiling import Bounds
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.id_kinds import derived_id, home_of
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_shared.runtime.ids import Kind, is_id, new_id
from sandlot_shared.runtime.rate_limit import TokenBucket
from sandlot_shared.store import Store
from sandlot_shared.store.config import ceilings, confinement, tenants
from sandlot_shared.store.log.idempotency import Claim

HttpRequest = Request[Any, Any, Any]
AnyRequest = ASGIConnection[Any, Any, Any, Any]

# The key in an ASGI scope for the ports' domain of the region that the client called.
PORTS_DOMAIN = "sandlot.ports_domain"
_TAKES_OUT = re.compile(r"/v1/(sandboxes|snapshots)/[^/]+/(move|copy|suspend)")


@dataclass(frozen=True)
class Backend:
    store: Store
    bus: Bus
    event_waiters: EventWaiters
    worker_cache: WorkerCache
    key_watcher: KeyWatcher
    encryption_key: bytes
    ports_domain: str
    peers: Peers
    config_sync: ConfigSync
    webhook_ranges: list[IPv4Network]
    checkpoint_every_s: float
    activity: ActivityBuffer
    rate_limits: dict[str, tuple[float, TokenBucket]] = field(default_factory=dict)
    loads: TenantLoads = field(default_factory=lambda: defaultdict(TenantLoad))
    visitor_loads: TenantLoads = field(default_factory=lambda: defaultdict(TenantLoad))
    """Separate from `shares`, so that the visitors of a public port cannot lock its owner out."""
    history_turns: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )
    usage_turns: defaultdict[str, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )
    room_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    usage_reports: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))

    @cached_property
    def fence(self) -> Fence:
        return Fence(self.store, self.peers)

    @cached_property
    def scheduler_probe(self) -> SchedulerProbe:
        return SchedulerProbe(self.bus)


@dataclass
class Caller:
    backend: Backend
    tenant_id: str
    request: OpenRequest = field(default_factory=OpenRequest)
    key_id: str | None = None
    """The key that is calling, or that made the token or link. Events name it as their actor."""
    may_see_inside: bool = False
    """False for a key with only the scope `read`, which is shown no command line or output."""
    _bounds: Bounds | None = field(default=None, init=False)

    @property
    def store(self) -> Store:
        return self.backend.store

    async def sandbox(self, reference: str) -> Sandbox:
        return await self.backend.fence.resolve(self.tenant_id, reference)

    async def bounds(self) -> Bounds:
        """The tenant's ceiling, read at most once for a request."""
        self._bounds = self._bounds or await ceilings.bounds_of(self.store, self.tenant_id)
        return self._bounds

    def claim(self, idempotency_key: str | None, *request: object) -> Claim | None:
        if idempotency_key is None:
            return None
        return Claim(self.tenant_id, idempotency_key, self.fingerprint(*request))

    async def id_in(self, sandbox: str, kind: Kind, idempotency_key: str | None) -> str:
        """For something that a guest makes once for each id, so that a retry is safe.

        A key gives the same id in whichever region the sandbox is.
        """
        region = self.store.region
        if not idempotency_key:
            return new_id(kind, region)
        if self.backend.peers.others:
            region = home_of(
                sandbox if is_id(sandbox, Kind.SANDBOX) else (await self.sandbox(sandbox)).id
            )
        return derived_id(kind, region, self.tenant_id, idempotency_key)

    def fingerprint(self, *request: object) -> str:
        """An HMAC, because a request can hold a secret short enough to guess from a plain hash."""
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
        raise RequestError(Code.UNAUTHORIZED, "send an API key as Authorization: Bearer KEY")
    return key.strip()


async def admit_key(request: AnyRequest, key: str) -> None:
    backend = backend_of(request)
    if (admission := await tenants.identify(backend.store, key.strip())) is None:
        raise tenants.key_refused()
    # A stream's key is checked again while it runs, but it counts as one request.
    if admission.requests_per_s and "caller" not in request.state:
        _count_request(backend, admission.tenant_id, admission.requests_per_s)
    admit_caller(request, admission)


def admit_caller(request: AnyRequest, admission: tenants.Admission) -> None:
    """Every route's caller is made here, so no route can skip the check of its scope."""
    backend, opened = backend_of(request), open_request_of(request.scope)
    backend.key_watcher.watch(opened, admission)
    scopes.require(admission, scopes.needed_by(request.route_handler.opt))
    _check_region(request, admission)
    opened.admit(backend.loads[admission.tenant_id])
    request.state.caller = Caller(
        backend, admission.tenant_id, opened, admission.key_id, admission.allows("use")
    )


def _check_region(request: AnyRequest, admission: tenants.Admission) -> None:
    """In a region that a tenant may not use, it can only read, delete and take out what it has."""
    region, method = backend_of(request).store.region, request.scope.get("method")
    if admission.confined_to is None or region in admission.confined_to:
        return
    is_taking_out = method == "POST" and _TAKES_OUT.fullmatch(request.scope["path"])
    if not (is_taking_out or method in ("GET", "HEAD", "DELETE")):
        raise confinement.refusal(region, admission.confined_to)


def _count_request(backend: Backend, tenant_id: str, per_s: float) -> None:
    if (known := backend.rate_limits.get(tenant_id)) is None or known[0] != per_s:
        known = backend.rate_limits[tenant_id] = per_s, TokenBucket(per_s, max(2 * per_s, 1))
    if not known[1].take():
        raise RequestError(Code.RATE_LIMITED, f"the tenant's limit is {per_s:g} requests a second")


def caller_of(request: AnyRequest) -> Caller:
    caller: Caller = request.state.caller
    return caller


def ports_domain_for(request: AnyRequest) -> str:
    """The domain of sandboxes' ports, with the port on which the caller reached the API."""
    _, colon, port = request.headers.get("host", "").rpartition("]")[2].partition(":")
    return f"{request.scope.get(PORTS_DOMAIN, backend_of(request).ports_domain)}{colon}{port}"
