"""Whether the service works, and on which workers."""

from litestar import get

from sandlot_api.caller import HttpRequest, backend_of
from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.store import workers


@get("/healthz", security=[{}])
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@get("/readyz", security=[{}])
async def readyz(request: HttpRequest) -> dict[str, str]:
    """The database, the bus, a scheduler and a worker all answer."""
    backend = backend_of(request)
    if not any(worker.live for worker in await workers.list_workers(backend.store)):
        raise Refusal(Code.UNAVAILABLE, "no worker is answering")
    try:
        await backend.bus.client.request(backend.bus.subjects.ping, timeout=1)
    except Exception:
        raise Refusal(Code.UNAVAILABLE, "no scheduler is answering on the bus") from None
    return {"status": "ready"}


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
