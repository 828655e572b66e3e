"""Whether the service works, and on which workers."""

import asyncio
import random
from contextlib import suppress
from typing import Literal

import nats.errors
from litestar import get

from sandlot_api.caller import Backend, HttpRequest, backend_of
from sandlot_shared import link_tls, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.placement import Worker
from sandlot_shared.store import workers

_PATIENCE_S = 2
_WORKERS_TRIED = 3


@get("/healthz", security=[{}])
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@get("/readyz", security=[{}])
async def readyz(request: HttpRequest, of: Literal["all", "api"] = "all") -> dict[str, str]:
    """A create would be carried out. With `of=api`, only this api's database and bus count."""
    backend = backend_of(request)
    fleet = await asyncio.wait_for(workers.list_workers(backend.store), _PATIENCE_S)
    if not backend.bus.client.is_connected:
        raise Refusal(Code.UNAVAILABLE, "the bus is not answering")
    if of == "all":
        await _require_scheduler(backend)
        await _require_worker([each for each in fleet if each.live and not each.draining])
    return {"status": "ready"}


async def _require_scheduler(backend: Backend) -> None:
    try:
        answer = await backend.bus.client.request(backend.bus.subjects.ping, timeout=_PATIENCE_S)
    except nats.errors.Error:
        raise Refusal(Code.UNAVAILABLE, "no scheduler is answering on the bus") from None
    if answer.data:
        raise Refusal(Code.UNAVAILABLE, f"the scheduler cannot work: {answer.data.decode()}")


async def _require_worker(candidates: list[Worker]) -> None:
    """A heartbeat outlives its worker by some seconds, and its listener does not."""
    for worker in random.sample(candidates, min(len(candidates), _WORKERS_TRIED)):
        with suppress(OSError):
            address = link_tls.host_and_port(worker.status.address)
            _, writer = await asyncio.wait_for(asyncio.open_connection(*address), _PATIENCE_S)
            writer.close()
            return
    raise Refusal(Code.UNAVAILABLE, "no worker that takes sandboxes is answering")


@get("/workers")
async def list_workers(request: HttpRequest) -> wire.Page[wire.WorkerInfo]:
    """The workers that are answering. It says nothing of other tenants' sandboxes."""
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
        )
        for worker in await workers.list_workers(backend_of(request).store)
        if worker.live
    ]
    return wire.Page(items, None)


@get("/regions")
async def list_regions(request: HttpRequest) -> wire.Page[wire.RegionInfo]:
    """This one first, and then the others as it has just found them."""
    peers = backend_of(request).peers
    names = [peers.region, *peers.others]
    items = [wire.RegionInfo(each, peers.urls.get(each), each in peers.reachable) for each in names]
    return wire.Page(items, None)


OPEN_ROUTES = [healthz, readyz]
ROUTES = [list_workers, list_regions]
