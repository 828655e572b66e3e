"""The snapshotter's process."""

import asyncio

import structlog

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import snapshotter_name
from sandlot_shared.layers import Shelf
from sandlot_shared.service import run_service
from sandlot_shared.settings import SnapshotterSettings, by_region
from sandlot_shared.transfers import SnapshotterOrder, SnapshotterReport
from sandlot_snapshotter.jobs import Jobs
from sandlot_snapshotter.objects import open_objects

log = structlog.get_logger()


async def serve(settings: SnapshotterSettings) -> None:
    name = snapshotter_name(settings.worker_id)
    bus = Bus(settings, name)
    objects = open_objects(settings.store_url, settings.data_dir)

    async def report(message: SnapshotterReport) -> None:
        await bus.store(bus.subjects.transfer_reports(settings.worker_id), message)

    urls = by_region("peer_stores", settings.peer_stores)
    peers = {region: open_objects(url, settings.data_dir) for region, url in urls.items()}
    jobs = Jobs(objects, Shelf(settings.data_dir), report, peers)

    async def on_order(_subject: str, order: SnapshotterOrder) -> None:
        jobs.accept(order)

    await bus.connect()
    log.info("working", worker_id=settings.worker_id)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(jobs.clear_leftovers())
            stream = bus.subjects.transfer_stream
            await bus.consume(stream, name, SnapshotterOrder, on_order)
    finally:
        await jobs.stop()
        await bus.close()


def main() -> None:
    run_service("snapshotter", SnapshotterSettings, serve)
