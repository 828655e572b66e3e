"""Health checks, and the lists of workers and regions."""

import asyncio
import random
from contextlib import suppress
from typing import Literal

from litestar import get

from sandlot_api.http.caller import HttpRequest, backend_of
from sandlot_api.http.scopes import READ
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.placement import Worker
from sandlot_shared.protocol import link_tls, wire
from sandlot_shared.store.state import workers

_TIMEOUT_S = 2
_WORKERS_TRIED = 3


@get("/healthz", security=[{}])
async def healthz() -> dict[str, str]:
    """Succeeds if the process is running."""
    return {"status": "ok"}


@get("/readyz", security=[{}])
async def readyz(
    request: HttpRequest, of: Literal["all", "services", "api"] = "all"
) -> dict[str, str]:
    """Succeeds if a create and a suspend could be carried out.

    With `of=services`, workers may be short of disk or memory, and the object store may be down.
    With `of=api`, only this api's database and bus count.
    """
    backend = backend_of(request)
    fleet = await asyncio.wait_for(workers.list_workers(backend.store), _TIMEOUT_S)
    if not backend.bus.client.is_connected:
        raise RequestError(Code.UNAVAILABLE, "the bus is not answering")
    if of != "api":
        await backend.scheduler_probe.require()
        candidates = [each for each in fleet if each.live and not each.draining]
        await _require_worker(_healthy(candidates) if of == "all" else candidates)
    return {"status": "ready"}


def _healthy(candidates: list[Worker]) -> list[Worker]:
    healthy = [each for each in candidates if not _problems(each)]
    if candidates and not healthy:
        problems = sorted({problem for each in candidates for problem in _problems(each)})
        raise RequestError(Code.UNAVAILABLE, f"no worker is healthy: {'; '.join(problems)}")
    return healthy


def _problems(worker: Worker) -> list[str]:
    """The worker's problems. They do not name it, because the route needs no API key."""
    health, store_error = worker.status.health, worker.status.store_error
    shortage = health and health.pressure and f"its host is short of {health.pressure}"
    return [each for each in (shortage, store_error) if each]


async def _require_worker(candidates: list[Worker]) -> None:
    """Connects to a worker, because a dead worker's last heartbeat stays valid for some seconds."""
    for worker in random.sample(candidates, min(len(candidates), _WORKERS_TRIED)):
        with suppress(OSError):
            address = link_tls.host_and_port(worker.status.address)
            _, writer = await asyncio.wait_for(asyncio.open_connection(*address), _TIMEOUT_S)
            writer.close()
            return
    raise RequestError(Code.UNAVAILABLE, "no worker that takes sandboxes is answering")


@get("/workers", opt=READ)
async def list_workers(request: HttpRequest) -> wire.Page[wire.WorkerInfo]:
    """Lists the live workers. Of other tenants' sandboxes it reveals only each worker's totals."""
    items = [
        wire.WorkerInfo(
            id=worker.id,
            vmm=worker.status.vmm,
            vmm_version=worker.status.vmm_version,
            accelerator=worker.status.accelerator,
            architecture=worker.status.architecture,
            cpu=worker.status.cpu,
            choice_reason=worker.status.choice_reason,
            pool_ready=worker.status.pool_ready,
            pool_target=worker.status.pool_target,
            slots=worker.status.slots,
            slots_used=worker.slots_used,
            memory_mib=worker.status.memory_mib,
            memory_reserved_mib=worker.memory_used_mib,
            disk_mib=worker.status.disk_mib,
            disk_reserved_mib=worker.disk_used_mib,
            draining=worker.draining,
            problems=_problems(worker),
        )
        for worker in await workers.list_workers(backend_of(request).store)
        if worker.live
    ]
    return wire.Page(items, None)


@get("/regions", opt=READ)
async def list_regions(request: HttpRequest) -> wire.Page[wire.RegionInfo]:
    """Lists the regions, this one first, and whether each was reachable at the last check."""
    peers = backend_of(request).peers
    names = [peers.region, *peers.others]
    items = [wire.RegionInfo(each, peers.urls.get(each), each in peers.reachable) for each in names]
    return wire.Page(items, None)


OPEN_ROUTES = [healthz, readyz]
ROUTES = [list_workers, list_regions]
