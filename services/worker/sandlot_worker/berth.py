"""One sandbox on this worker: brings its VM to the phase that the highest order names."""

import asyncio
import errno
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
from msgspec.structs import replace

from sandlot_shared import telemetry
from sandlot_shared.background import afterwards
from sandlot_shared.crash_points import crash_point
from sandlot_shared.errors import Cause, Failed
from sandlot_shared.events import Capture, Failure
from sandlot_shared.messages import Order, Phase, Report, Start
from sandlot_worker.activity import Activity
from sandlot_worker.builds.builder import Workshop
from sandlot_worker.command_log import CommandLog
from sandlot_worker.instances import Instances
from sandlot_worker.machines import LayerMissing, Machine
from sandlot_worker.records import Record, Records

log = structlog.get_logger()

_MAX_MESSAGE_LENGTH = 4000


class Berth:
    def __init__(
        self,
        record: Record,
        machines: list[Machine],
        workshop: Workshop,
        records: Records,
        send: Callable[[Report], None],
    ) -> None:
        self.record = record
        self.activity = Activity(record.active_at)
        self.commands = CommandLog(record.order.sandbox_id, workshop.journal)
        self._instances = Instances(workshop, machines, self.converge)
        self.meter = self._instances.meter
        self._records = records
        self._warden = workshop.warden
        self._lease = workshop.lease
        self._was_fenced = self.is_fenced
        self._send = send
        self._converging: asyncio.Task[None] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._saved_network = record.order.network
        self._stale = False
        self._settled = asyncio.Event()
        if machine := self._instances.alive(record.order.instance):
            self.activity.watch_commands(machine)
            self.commands.watch(machine)

    def accept(self, order: Order) -> None:
        """Ignores a lower order, and answers an equal one with the same report."""
        known, report = self.record.order, self.record.report
        if order.rank > known.rank:
            self.record.order = order
            if self._starting and order.instance != known.instance:
                self._starting.cancel()
            # A wake is activity. So is a failed suspend, or an idle one would be tried at once.
            if order.goal != known.goal and (order.goal == Phase.RUNNING or known.min_idle_s):
                self.activity.touch()
            self.converge()
        elif order.rank == known.rank and not self._converging:
            # A failed operation stays failed, but clean-up and taking back are tried again.
            final = order.operation_id is not None and order.goal != Phase.GONE
            if report and report.rank == order.rank and (final or report.phase == order.goal):
                self._send(report)
            else:
                self.converge()

    @property
    def is_fenced(self) -> bool:
        """Another copy may be running elsewhere, or soon will be."""
        return self._lease.forbids(self.record.order)

    def follow_lease(self) -> None:
        if self.is_fenced != self._was_fenced:
            self._was_fenced = not self._was_fenced
            self.converge()

    def converge(self) -> None:
        self._stale = True
        self._settled.clear()
        if self._converging is None:
            self._converging = asyncio.create_task(self._converge())

    async def enter(self) -> Machine | None:
        """The VM for a call. This waits through a capture, a suspend and a rollback."""
        while not self._settled.is_set():
            await self._settled.wait()
        return self._instances.get(self.record.order.instance)

    def idle_s(self) -> float:
        machine = self._instances.alive(self.record.order.instance)
        return time.time() - self.activity.active_at(machine.paused) if machine else 0

    def save_activity(self) -> None:
        if (active_at := self.activity.active_at(paused=True)) != self.record.active_at:
            self.record.active_at = active_at
            with suppress(OSError):
                self._records.save(self.record)

    async def stop(self) -> None:
        """Leaves the VM as it is, for the next worker process."""
        self._instances.let_go()
        self.activity.stop_watching()
        self.commands.stop_watching()
        if converging := self._converging:
            converging.cancel()
            await asyncio.wait([converging])

    async def _converge(self) -> None:
        try:
            while self._stale:
                self._stale = False
                order = self.record.order
                with telemetry.span(
                    f"worker.{order.goal}",
                    order.traceparent,
                    sandbox_id=order.sandbox_id,
                    operation_id=order.operation_id,
                ):
                    self._report(order, await self._attempt(order))
        except OSError:
            # The order goes unanswered, so the scheduler sends it again.
            log.exception("could not save a record", sandbox_id=self.record.order.sandbox_id)
        finally:
            self._converging = None
            order = self.record.order
            # A write that got in now would be missing from the snapshot, or from the VM that stays.
            undecided = order.start and order.start.brings_state
            if order.goal != Phase.FROZEN and not undecided:
                self._settled.set()

    async def _attempt(self, order: Order) -> Capture | Failed | LayerMissing | None:
        try:
            try:
                return await self._reach(order)
            finally:
                # An order that fails half way must not keep a fenced VM running.
                if self.is_fenced and (machine := self._instances.alive(order.instance)):
                    await machine.pause()
                    self._was_fenced = True
        except (Failed, LayerMissing) as setback:
            return setback
        except Exception as error:
            log.exception("an order failed")
            return Failed(Cause.WORKER_ERROR, repr(error))

    async def _reach(self, order: Order) -> Capture | None:
        if order.goal == Phase.GONE:
            self._refuse_unless_idle(order)
            crash_point("worker.release")
            await self._instances.destroy_all_but(None)
            return None
        if order.last_stored:
            await self._instances.rest_on(*order.last_stored)
        if order.start:
            await self._start(order, order.start)
        elif order.epoch:
            await self._instances.destroy_all_but(order.instance)
        if (machine := self._instances.alive(order.instance)) is None:
            return None
        await self._warden.enforce(order, machine.parts.cell.network)
        capture = await self._capture(order, machine, order.capture) if order.capture else None
        self._was_fenced = self.is_fenced
        if order.goal != Phase.RUNNING or self._was_fenced:
            await machine.pause()
        elif machine.paused:
            await machine.resume()
            self.activity.renew_watch(machine)
            self.commands.renew_watch(machine)
        return capture

    async def _start(self, order: Order, start: Start) -> None:
        assert order.instance is not None
        earlier = self.record.report
        # A report means that it was started before: a second VM would be a blank one.
        tried = earlier and earlier.instance == order.instance and not earlier.lacks_layer
        if tried or self._instances.get(order.instance):
            return
        self._starting = asyncio.create_task(self._instances.start(order, start, order.instance))
        try:
            await self._starting
        except asyncio.CancelledError:
            if self._converging and self._converging.cancelling():
                raise
        finally:
            self._starting = None
        crash_point("worker.started")
        self.activity.touch()
        if start.layer_id and (machine := self._instances.alive(order.instance)):
            self.activity.watch_commands(machine)
            self.commands.watch(machine)

    async def _capture(self, order: Order, machine: Machine, layer_id: str) -> Capture:
        earlier = self.record.report
        if earlier and earlier.rank == order.rank and earlier.capture:
            return earlier.capture  # A second capture would put other bytes under the same id.
        self._refuse_unless_idle(order)
        try:
            # Or a restart would go by the last order, and let the VM run past its capture.
            self._records.save(self.record)
        except OSError as error:
            cause = Cause.HOST_DISK_FULL if error.errno == errno.ENOSPC else Cause.WORKER_ERROR
            raise Failed(cause, f"the worker cannot write: {error.strerror}") from error
        capture = await self._instances.capture(machine, layer_id, order.goal)
        crash_point("worker.captured")
        return capture

    def _refuse_unless_idle(self, order: Order) -> None:
        alive = self._instances.alive(order.instance)
        if alive and order.min_idle_s is not None and self.idle_s() < order.min_idle_s:
            raise Failed(Cause.NOT_IDLE, "the sandbox has been used since it was found idle")

    def _report(self, order: Order, outcome: Capture | Failed | LayerMissing | None) -> None:
        machine, earlier = self._instances.get(order.instance), self.record.report
        capture = outcome if isinstance(outcome, Capture) else None
        failure = _failure(outcome) if isinstance(outcome, Exception) else None
        if not self._instances.alive(order.instance):
            self._warden.release(order.sandbox_id)
        if order.goal == Phase.GONE and not self._instances:
            phase = Phase.GONE
        elif machine is None or machine.ended.done():
            phase = Phase.STOPPED
            failure = _failure(machine.ended.result()) if machine else failure
            known = earlier and (earlier.phase, earlier.instance) == (phase, order.instance)
            if earlier and known and not earlier.lacks_layer:
                failure = earlier.failure  # Only the first look at an ended VM knows why it ended.
        elif order.goal == Phase.FROZEN and capture:
            phase = Phase.FROZEN
        else:
            only_fenced = self._was_fenced and order.goal == Phase.RUNNING
            phase = Phase.PAUSED if machine.paused and not only_fenced else Phase.RUNNING
        report = Report(
            sandbox_id=order.sandbox_id,
            epoch=order.epoch,
            version=order.version,
            phase=phase,
            instance=order.instance,
            failure=failure,
            source=machine.source if machine else None,
            capture=capture,
            lacks_layer=isinstance(outcome, LayerMissing),
            traceparent=telemetry.traceparent() or order.traceparent,
        )
        self._save(order, report)
        self._send(report)
        if report.lacks_layer:
            log.info("asked for its snapshot to be fetched")
        else:
            afterwards(partial(log.info, "reported", phase=phase, cause=failure and failure.cause))

    def _save(self, order: Order, report: Report) -> None:
        self.record.active_at = self.activity.active_at(paused=True)
        try:
            # After a power cut, a record that still named the old instance would erase the new.
            replaces = order.start is not None and order.start.brings_state
            self._records.save(replace(self.record, report=report), sync=replaces)
            self._saved_network = self.record.order.network
        except OSError:
            # Once the scheduler knows of a VM or a capture, no restart may make another.
            # Nor may a restart bring back a policy that the scheduler thinks is replaced.
            binding = order.start or report.capture or order.network != self._saved_network
            if binding and not report.failure and order.goal != Phase.GONE:
                raise
            log.exception("could not save a record")
        self.record.report = report


def _failure(setback: Failed | LayerMissing) -> Failure:
    """The message can quote the guest's console, and PostgreSQL refuses NUL."""
    if not isinstance(setback, Failed):
        return Failure(Cause.WORKER_ERROR, "the snapshot left the worker's cache before its use")
    text = setback.message[-_MAX_MESSAGE_LENGTH:].replace("\0", "")
    return Failure(setback.cause, text.encode(errors="replace").decode())
