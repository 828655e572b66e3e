"""SIMULATED workers: they speak the real protocol, and report each order done without any VM."""

import asyncio
import gc
from contextlib import suppress

import msgspec
import nats.errors

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import worker_name
from sandlot_shared.domain.sandbox.orders import order_for
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.messages import Heartbeat, Order, Phase, Report, WorkerStatus
from sandlot_shared.runtime.service import run_service
from sandlot_shared.runtime.settings import ControlSettings
from sandlot_shared.store.connect import open_store
from sandlot_shared.store.projections import sandboxes

WORKERS = 200
HEARTBEAT_S = 2

_STATUS = WorkerStatus(
    address="127.0.0.1:1",
    vmm="simulated",
    vmm_version="0",
    accelerator="none",
    architecture="none",
    cpu="none",
    compatibility="simulated",
    slots=128,
    memory_mib=128 * 1024,
    largest=Size(8, 8192, 8192),
    templates=("base",),
    pool_ready=0,
    pool_target=0,
)


def _report_done(order: Order) -> Report:
    return Report(
        sandbox_id=order.sandbox_id,
        epoch=order.epoch,
        version=order.version,
        phase=order.goal,
        instance=order.instance,
    )


async def _work(bus: Bus, number: int, database_id: str, held: dict[str, Report]) -> None:
    worker_id = f"simulated-{number}"

    async def send_heartbeat() -> bool:
        heartbeat = Heartbeat(status=_STATUS, holdings=list(held.values()), database_id=database_id)
        with suppress(nats.errors.Error):
            subject = bus.subjects.heartbeats(worker_id)
            return bool(await bus.client.request(subject, msgspec.json.encode(heartbeat), 5))
        return False

    async def on_order(_subject: str, order: Order) -> None:
        report = held[order.sandbox_id] = _report_done(order)
        if order.goal == Phase.GONE:
            del held[order.sandbox_id]
        await bus.post(bus.subjects.reports(worker_id), report)

    await asyncio.sleep(HEARTBEAT_S * number / WORKERS)
    while not await send_heartbeat():
        await asyncio.sleep(HEARTBEAT_S)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(
            bus.consume(bus.subjects.order_stream, worker_name(worker_id), Order, on_order)
        )
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            await send_heartbeat()


async def _serve(settings: ControlSettings) -> None:
    store = await open_store(settings.database_url, settings.region)
    held: dict[str | None, dict[str, Report]] = {f"simulated-{n}": {} for n in range(WORKERS)}
    for sandbox in await sandboxes.live(store):
        held[sandbox.worker_id][sandbox.id] = _report_done(order_for(sandbox))
    await store.close()
    await (bus := Bus(settings, "simulated")).connect()
    async with asyncio.TaskGroup() as tasks:
        for number, holdings in enumerate(held.values()):
            tasks.create_task(_work(bus, number, store.database_id, holdings))


if __name__ == "__main__":
    gc.freeze()  # As a real worker does.
    run_service("simulated workers", ControlSettings, _serve)
