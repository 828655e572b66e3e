"""Runs one job for each order, however often the order is repeated, and reports its result."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import structlog
from msgspec import structs
from nacl.exceptions import CryptoError

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.events import Failure
from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.protocol.transfers import (
    CHUNK_SECRET,
    Collect,
    Collected,
    Encrypt,
    Encrypted,
    Erase,
    Erased,
    Progress,
    SnapshotterOrder,
    SnapshotterReport,
    Transfer,
    Transferred,
)
from sandlot_shared.runtime import keys, telemetry
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_snapshotter import drafts
from sandlot_snapshotter.collect import collect, erase_tenant
from sandlot_snapshotter.concurrency import Limits, ProgressMeter, run_in_thread
from sandlot_snapshotter.copy import Copier
from sandlot_snapshotter.encrypt import FamilyEncryption, Outcome
from sandlot_snapshotter.fetch import Fetcher
from sandlot_snapshotter.object_store import ObjectStore
from sandlot_snapshotter.repository import Keyring, Repository, check_database
from sandlot_snapshotter.store import Storer

log = structlog.get_logger()

PROGRESS_EVERY_S = 1.0
_DEFAULT_TIMEOUT_S = 900
_REMEMBERED_ANSWERS = 4096
_COLLECTIONS_AT_ONCE = 2
# So that each report fits one message.
_LAYERS_PER_REPORT = 10_000


class _TransferKey(NamedTuple):
    direction: str
    sandbox_id: str
    operation_id: str
    layer_id: str
    memory: bool
    is_precopy: bool


class Jobs:
    def __init__(
        self,
        objects: ObjectStore,
        layer_cache: LayerCache,
        worker_key: bytes,
        report: Callable[[SnapshotterReport], Awaitable[None]],
        peers: Mapping[str, ObjectStore] | None = None,
    ) -> None:
        self._objects = objects
        self._layer_cache = layer_cache
        self._worker_key = worker_key
        self._send = report
        self._limits = limits = Limits()
        self._storer = Storer(Repository(objects), layer_cache, limits)
        self._fetcher = Fetcher(Repository(objects), layer_cache, limits)
        self._copier = Copier(Repository(objects), peers or {}, limits)
        self._collecting = asyncio.Semaphore(_COLLECTIONS_AT_ONCE)
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._answers: dict[_TransferKey, Transferred] = {}

    def accept(self, order: SnapshotterOrder) -> None:
        if isinstance(order, Transfer):
            if not order.sealed_keys:
                return  # It was queued before an upgrade. The scheduler sends it again, with keys.
            key = _TransferKey(
                order.direction,
                order.sandbox_id,
                order.operation_id,
                order.layer_id,
                order.memory,
                order.is_precopy,
            )
            if not order.is_precopy:
                self._drop_precopies(order.sandbox_id)
            self._start(key, lambda: self._answer(key, order))
        elif isinstance(order, Erase):
            self._start(("erase", order.tenant_id), lambda: self._erase(order))
        elif isinstance(order, Encrypt):
            if order.expires_at > datetime.now(UTC):
                self._start(
                    ("encrypt", order.tenant_id, order.family), lambda: self._encrypt(order)
                )
            else:
                log.warning("dropped an expired order to encrypt", family=order.family)
        else:
            self._start((order.tenant_id, order.family), lambda: self._collect(order))

    async def clear_leftovers(self) -> None:
        """Each fetch does this too, since the layer cache may not be mounted yet."""
        await run_in_thread(drafts.clear_leftovers, self._layer_cache)

    async def stop(self) -> None:
        await _cancel(list(self._running.values()))

    def _start(self, key: Hashable, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if key not in self._running:
            self._running[key] = task = asyncio.create_task(job())
            task.add_done_callback(lambda _: self._running.pop(key))

    def _drop_precopies(self, sandbox_id: str) -> None:
        """They have given way, and must not slow the transfer that has taken their place.

        If this order is the stale one, the pre-copy's comes again.
        """
        for key, task in self._running.items():
            is_own = (
                isinstance(key, _TransferKey) and key.is_precopy and key.sandbox_id == sandbox_id
            )
            if is_own and not task.cancelling():
                task.cancel()

    async def _answer(self, key: _TransferKey, order: Transfer) -> None:
        if (answer := self._answers.get(key)) is None:
            answer = await self._run(order)
            # Do not remember a successful fetch: the worker may evict the layer before a repeat.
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
            meter = ProgressMeter()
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

    async def _transfer(
        self, order: Transfer, meter: ProgressMeter, answer: Transferred
    ) -> Transferred:
        keyring = Keyring(self._open_keys(order), order.may_be_clear)
        repository = Repository.of_family(self._objects, order.tenant_id, order.family, keyring)
        if order.direction == "fetch":
            await self._fetcher.fetch(
                repository, order.layer_id, order.memory, meter, order.parent_id
            )
            crash_point("snapshotter.fetch.done")
            return answer
        await check_database(self._objects, order.database_id)
        if foreign := order.foreign:
            stored = await self._copier.copy(
                foreign, order.tenant_id, repository, order.layer_id, meter, order.parent_id
            )
        else:
            stored = await self._storer.store(repository, order.layer_id, meter)
        return structs.replace(
            answer,
            stored_bytes=stored.stored_bytes,
            whole_bytes=stored.whole_bytes,
            public_layers=stored.public_layers,
            is_encrypted=True,
        )

    def _open_keys(self, order: Transfer | Encrypt) -> dict[str, bytes]:
        context = keys.layers_context(order.tenant_id)
        try:
            return keys.open_keys(self._worker_key, context, order.sealed_keys)
        except CryptoError:
            why = "the snapshotter's SANDLOT_WORKER_KEY_FILE is not this worker's key"
            raise Failed(Cause.WORKER_ERROR, why) from None

    async def _encrypt(self, order: Encrypt) -> None:
        """It has no deadline, since a large family would only start again."""
        with telemetry.span("snapshotter.encrypt", tenant_id=order.tenant_id, family=order.family):
            try:
                opened = self._open_keys(order)
                keyring = Keyring(opened, set(order.clear))
                repository = Repository.of_family(
                    self._objects, order.tenant_id, order.family, keyring
                )
                await check_database(self._objects, order.database_id)
                encryption = FamilyEncryption(repository, opened[CHUNK_SECRET], self._limits)
                outcome = await encryption.run(order.layers, order.clear, set(order.in_use))
            except Failed as failure:
                outcome = Outcome([], [], failure.message)
            if outcome.error:
                log.error("could not encrypt", family=order.family, why=outcome.error)
            log.info("encrypted", family=order.family, layers=len(outcome.encrypted))
            for at in range(0, len(order.layers), _LAYERS_PER_REPORT):
                part = slice(at, at + _LAYERS_PER_REPORT)
                await self._report(
                    Encrypted(
                        family=order.family,
                        encrypted=outcome.encrypted[part],
                        cleaned=outcome.cleaned[part],
                        error=outcome.error,
                    )
                )

    async def _report_progress(self, order: Transfer, meter: ProgressMeter) -> None:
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
                repository = Repository(self._objects)
                if order.tenant_id is not None or order.family is not None:
                    repository = Repository.of_family(self._objects, order.tenant_id, order.family)
                async with self._collecting:
                    await check_database(self._objects, order.database_id)
                    await self._stop_storing(set(order.dead) - set(order.live))
                    emptied = await collect(repository, order.live, order.dead, order.stored)
            except Failed as failure:
                log.error("could not collect", cause=failure.cause, why=failure.message)
                return
            log.info("collected", dead=len(order.dead), emptied=len(emptied))
            gone = set(emptied)
            for at in range(0, len(order.dead) or 1, _LAYERS_PER_REPORT):
                dead = order.dead[at : at + _LAYERS_PER_REPORT]
                await self._report(Collected(dead=dead, emptied=[e for e in dead if e in gone]))

    async def _erase(self, order: Erase) -> None:
        with telemetry.span("snapshotter.erase", tenant_id=order.tenant_id):
            error = None
            try:
                await check_database(self._objects, order.database_id)
                await erase_tenant(self._objects, order.tenant_id)
            except Failed as failure:
                log.error("could not erase", tenant_id=order.tenant_id, why=failure.message)
                error = failure.message
            await self._report(Erased(order.tenant_id, error))

    async def _stop_storing(self, layer_ids: set[str]) -> None:
        """Cancels the stores of dead layers, which would write into folders reported as empty."""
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
