"""Creates the streams and consumers, again whenever NATS may have lost them."""

import asyncio
from contextlib import suppress

from nats.js import api
from nats.js.errors import NotFoundError

from sandlot_shared.bus.connection import Bus
from sandlot_shared.bus.subjects import EVENT_CONSUMERS, SCHEDULER, snapshotter_name, worker_name

# The work of an older message is recovered from PostgreSQL. Workers remember a deleted sandbox for
# longer than this, so a late order cannot bring it back.
MAX_AGE_S = 3600
_ACK_WAIT_S = 5


class Topology:
    def __init__(self, bus: Bus, replicas: int = 1) -> None:
        self._bus = bus
        self._replicas = replicas
        self._lock = asyncio.Lock()
        self._made: set[str] = set()
        bus.on_gap.append(self.invalidate)

    def invalidate(self) -> None:
        self._made = set()

    async def ensure(self, worker_id: str | None = None) -> None:
        """Create the streams and the scheduler's consumers, and those of a worker if given."""
        subjects = self._bus.subjects
        if (worker_name(worker_id) if worker_id else SCHEDULER) in self._made:
            return
        async with self._lock:
            # `invalidate` replaces the set. If that happens meanwhile, we only add to the old one.
            made = self._made
            if SCHEDULER not in made:
                await self._make_streams()
                for name, event_type in EVENT_CONSUMERS.items():
                    subject = subjects.event(event_type)
                    await self._make_consumer(subjects.event_stream, name, subject)
                await self._make_consumer(subjects.report_stream, SCHEDULER, subjects.reports())
                await self._make_consumer(
                    subjects.transfer_report_stream, SCHEDULER, subjects.transfer_reports()
                )
                await self._make_consumer(subjects.activity_stream, SCHEDULER, subjects.activity())
                made.add(SCHEDULER)
            if worker_id and (name := worker_name(worker_id)) not in made:
                await self._make_consumer(subjects.order_stream, name, subjects.orders(worker_id))
                await self._make_consumer(
                    subjects.transfer_stream,
                    snapshotter_name(worker_id),
                    subjects.transfers(worker_id),
                )
                made.add(name)

    async def remove(self, worker_id: str) -> None:
        """Delete a worker's consumers, so that nobody can pull the orders on its subjects."""
        subjects = self._bus.subjects
        async with self._lock:
            for stream, name in (
                (subjects.order_stream, worker_name(worker_id)),
                (subjects.transfer_stream, snapshotter_name(worker_id)),
            ):
                with suppress(NotFoundError):
                    await self._bus.jetstream.delete_consumer(stream, name)

    async def _make_streams(self) -> None:
        subjects, queue = self._bus.subjects, api.RetentionPolicy.WORK_QUEUE
        to_listeners = api.RePublish(src=subjects.event(), dest=subjects.stored_event())
        for name, subject, retention, republish in (
            (subjects.event_stream, subjects.event(), api.RetentionPolicy.LIMITS, to_listeners),
            (subjects.order_stream, subjects.orders(), queue, None),
            (subjects.report_stream, subjects.reports(), queue, None),
            (subjects.activity_stream, subjects.activity(), queue, None),
            (subjects.transfer_stream, subjects.transfers(), queue, None),
            (subjects.transfer_report_stream, subjects.transfer_reports(), queue, None),
        ):
            try:
                await self._bus.jetstream.stream_info(name)
            except NotFoundError:
                await self._bus.jetstream.add_stream(
                    name=name,
                    subjects=[subject],
                    retention=retention,
                    republish=republish,
                    max_age=MAX_AGE_S,
                    num_replicas=self._replicas,
                )

    async def _make_consumer(self, stream: str, name: str, subject: str) -> None:
        try:
            await self._bus.jetstream.consumer_info(stream, name)
        except NotFoundError:
            await self._bus.jetstream.add_consumer(
                stream, durable_name=name, filter_subject=subject, ack_wait=_ACK_WAIT_S
            )
