"""Turns orders, which repeat, into jobs, and jobs into reports."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from typing import Any, NamedTuple

import structlog
from msgspec import structs

from sandlot_shared import telemetry
from sandlot_shared.crash_points import crash_point
from sandlot_shared.errors import Cause, Failed
from sandlot_shared.events import Failure
from sandlot_shared.layers import Shelf
from sandlot_shared.transfers import (
    Collect,
    Collected,
    Progress,
    SnapshotterOrder,
    SnapshotterReport,
    Transfer,
    Transferred,
)
from sandlot_snapshotter import drafts
from sandlot_snapshotter.archive import Archive, check_database
from sandlot_snapshotter.collecting import collect
from sandlot_snapshotter.concurrency import Limits, Meter, blocking
from sandlot_snapshotter.copying import Copier
from sandlot_snapshotter.fetching import Fetcher
from sandlot_snapshotter.objects import Objects
from sandlot_snapshotter.storing import Storer

log = structlog.get_logger()

PROGRESS_EVERY_S = 1.0
_DEFAULT_TIMEOUT_S = 900
_REMEMBERED_ANSWERS = 4096
_COLLECTIONS_AT_ONCE = 2


class _TransferKey(NamedTuple):
    direction: str
    sandbox_id: str
    operation_id: str
    layer_id: str
    memory: bool


class Jobs:
    def __init__(
        self,
        objects: Objects,
        shelf: Shelf,
        report: Callable[[SnapshotterReport], Awaitable[None]],
        peers: Mapping[str, Objects] | None = None,
    ) -> None:
        self._objects = objects
        self._shelf = shelf
        self._send = report
        limits = Limits()
        self._storer = Storer(Archive(objects), shelf, limits)
        self._fetcher = Fetcher(Archive(objects), shelf, limits)
        self._copier = Copier(Archive(objects), peers or {}, limits)
        self._collecting = asyncio.Semaphore(_COLLECTIONS_AT_ONCE)
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._answers: dict[_TransferKey, Transferred] = {}

    def accept(self, order: SnapshotterOrder) -> None:
        if isinstance(order, Transfer):
            key = _TransferKey(
                order.direction, order.sandbox_id, order.operation_id, order.layer_id, order.memory
            )
            self._start(key, lambda: self._answer(key, order))
        else:
            self._start((order.tenant_id, order.family), lambda: self._collect(order))

    async def clear_leftovers(self) -> None:
        """Each fetch does this too, since the shelf may not be mounted yet."""
        await blocking(drafts.clear_leftovers, self._shelf)

    async def stop(self) -> None:
        await _cancel(list(self._running.values()))

    def _start(self, key: Hashable, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if key not in self._running:
            self._running[key] = task = asyncio.create_task(job())
            task.add_done_callback(lambda _: self._running.pop(key))

    async def _answer(self, key: _TransferKey, order: Transfer) -> None:
        if (answer := self._answers.get(key)) is None:
            answer = await self._run(order)
            # A fetch that succeeded is looked at again: the worker may have evicted the layer.
            if answer.failure or order.direction == "store":
                self._answers[key] = answer
                if len(self._answers) > _REMEMBERED_ANSWERS:
                    del self._answers[next(iter(self._answers))]
        await self._report(answer)

    async def _run(self, order: Transfer) -> Transferred:
        with telemetry.span(
            f"snapshotter.{order.direction}",
            order.traceparent,
            operation_id=order.operation_id,
            sandbox_id=order.sandbox_id,
            layer_id=order.layer_id,
        ):
            answer = Transferred(
                direction=order.direction,
                sandbox_id=order.sandbox_id,
                operation_id=order.operation_id,
                layer_id=order.layer_id,
                traceparent=telemetry.traceparent() or order.traceparent,
            )
            meter = Meter()
            ticker = asyncio.create_task(self._report_progress(order, meter))
            try:
                async with asyncio.timeout(order.timeout_s or _DEFAULT_TIMEOUT_S):
                    answer = await self._transfer(order, meter, answer)
            except Exception as error:
                failure = _failure(error, order)
                log.warning("a transfer failed", cause=failure.cause, why=failure.message)
                return structs.replace(answer, failure=failure)
            finally:
                ticker.cancel()
            log.info("transferred", direction=order.direction, stored_bytes=answer.stored_bytes)
            return answer

    async def _transfer(self, order: Transfer, meter: Meter, answer: Transferred) -> Transferred:
        archive = Archive.of_family(self._objects, order.tenant_id, order.family)
        if order.direction == "fetch":
            await self._fetcher.fetch(archive, order.layer_id, order.memory, meter)
            crash_point("snapshotter.fetch.done")
            return answer
        await check_database(self._objects, order.database_id)
        if foreign := order.foreign:
            stored = await self._copier.copy(
                foreign, order.tenant_id, archive, order.layer_id, meter
            )
        else:
            stored = await self._storer.store(archive, order.layer_id, meter)
        return structs.replace(
            answer,
            stored_bytes=stored.stored_bytes,
            whole_bytes=stored.whole_bytes,
            public_layers=stored.public_layers,
        )

    async def _report_progress(self, order: Transfer, meter: Meter) -> None:
        while True:
            await asyncio.sleep(PROGRESS_EVERY_S)
            done, total = meter.read()
            await self._report(
                Progress(
                    operation_id=order.operation_id,
                    direction=order.direction,
                    done_bytes=done,
                    total_bytes=total,
                )
            )

    async def _collect(self, order: Collect) -> None:
        """A failure gets no report, so the scheduler keeps the dead layers and asks again."""
        with telemetry.span("snapshotter.collect", tenant_id=order.tenant_id, family=order.family):
            try:
                archive = Archive(self._objects)
                if order.tenant_id is not None or order.family is not None:
                    archive = Archive.of_family(self._objects, order.tenant_id, order.family)
                async with self._collecting:
                    await check_database(self._objects, order.database_id)
                    await self._stop_storing(set(order.dead) - set(order.live))
                    emptied = await collect(archive, order.live, order.dead, order.stored)
            except Failed as failure:
                log.error("could not collect", cause=failure.cause, why=failure.message)
                return
            log.info("collected", dead=len(order.dead), emptied=len(emptied))
            await self._report(Collected(dead=order.dead, emptied=emptied))

    async def _stop_storing(self, layer_ids: set[str]) -> None:
        """The job of a canceled operation would write on into a folder reported as empty."""
        await _cancel(
            [
                task
                for key, task in self._running.items()
                if isinstance(key, _TransferKey)
                and key.direction == "store"
                and key.layer_id in layer_ids
            ]
        )

    async def _report(self, report: SnapshotterReport) -> None:
        try:
            await self._send(report)
        except Exception as error:
            # No retry: the order comes again until it is answered.
            log.warning("could not report", error=repr(error))


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _failure(error: Exception, order: Transfer) -> Failure:
    if isinstance(error, Failed):
        return Failure(error.cause, error.message)
    if isinstance(error, TimeoutError):
        return Failure(Cause.TIMED_OUT, f"the snapshot's {order.direction} did not end in time")
    log.error("a transfer broke", exc_info=error)
    reason = error.strerror if isinstance(error, OSError) else type(error).__name__
    return Failure(Cause.WORKER_ERROR, f"could not {order.direction} the snapshot: {reason}")
