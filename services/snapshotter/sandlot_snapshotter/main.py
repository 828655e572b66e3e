"""The snapshotter's process."""

import asyncio
import ctypes
import os
from contextlib import suppress
from functools import partial

import structlog

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import snapshotter_name
from sandlot_shared.domain.errors import Failed
from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.protocol.store_health import StoreHealthFile
from sandlot_shared.protocol.transfers import SnapshotterOrder, SnapshotterReport
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.runtime.service import run_service
from sandlot_shared.runtime.settings import SnapshotterSettings, by_region
from sandlot_snapshotter.jobs import Jobs
from sandlot_snapshotter.manifest import CHUNK_BYTES
from sandlot_snapshotter.object_store import ObjectStore, open_object_store

log = structlog.get_logger()

_CHECK_EVERY_S = 5
# Options of mallopt(3). Without them, glibc returns each chunk's buffers to the kernel, and the
# page faults of the next ones take a third of a fetch's CPU time. With one arena, the threads reuse
# each other's buffers.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEEPS_BUFFERS = {
    _M_TRIM_THRESHOLD: 16 * CHUNK_BYTES,
    _M_MMAP_THRESHOLD: 3 * CHUNK_BYTES,
    _M_ARENA_MAX: 1,
}


async def _check_store(objects: ObjectStore, worker_id: str, health: StoreHealthFile) -> None:
    try:
        await objects.check(worker_id)
        error = None
    except Failed as failure:
        error = failure.message
    # The write fails if the worker has no folder yet, or if the disk is full, which it reports.
    with suppress(OSError):
        health.write(error)


async def serve(settings: SnapshotterSettings) -> None:
    name = snapshotter_name(settings.worker_id)
    bus = Bus(settings, name)
    objects = open_object_store(settings.store_url, settings.data_dir)

    async def report(message: SnapshotterReport) -> None:
        await bus.store(bus.subjects.transfer_reports(settings.worker_id), message)

    urls = by_region("peer_stores", settings.peer_stores)
    peers = {region: open_object_store(url, settings.data_dir) for region, url in urls.items()}
    worker_key = keys.read_key(settings.worker_key_file)
    jobs = Jobs(objects, LayerCache(settings.data_dir), worker_key, report, peers)

    async def on_order(_subject: str, order: SnapshotterOrder) -> None:
        jobs.accept(order)

    health = StoreHealthFile(settings.data_dir)
    check_store = partial(_check_store, objects, settings.worker_id, health)
    await bus.connect()
    log.info("working", worker_id=settings.worker_id)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(jobs.clear_leftovers())
            tasks.create_task(PeriodicTask("checking the store", check_store, _CHECK_EVERY_S).run())
            stream = bus.subjects.transfer_stream
            await bus.consume(stream, name, SnapshotterOrder, on_order)
    finally:
        await jobs.stop()
        await bus.close()


def main() -> None:
    os.umask(0o077)  # The files that it writes hold guests' memory.
    for option, value in _KEEPS_BUFFERS.items():
        ctypes.CDLL(None).mallopt(option, value)
    run_service("snapshotter", SnapshotterSettings, serve)
