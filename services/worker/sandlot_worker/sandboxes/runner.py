"""Runs one sandbox on this worker.

An order names a goal, such as running, paused or gone, and not a step. The runner keeps the
highest-ranked order that it has seen, and converges on it: one task does whatever is missing, saves
the sandbox's record, and reports the phase that it reached. So orders may be repeated, skipped or
delivered out of order. The same task runs when the VM ends, when it is held, and when the lease
changes.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
from msgspec.structs import replace

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol.messages import Order, Phase, Report, Start
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.crash_points import crash_point
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.restorer import LayerMissing
from sandlot_worker.microvm.volumes.mounting import VolumeMissing
from sandlot_worker.sandboxes.capturer import Capturer
from sandlot_worker.sandboxes.changes import ChangeTracker
from sandlot_worker.sandboxes.command_log import CommandLog
from sandlot_worker.sandboxes.context import WorkerContext
from sandlot_worker.sandboxes.entrypoint import start_entrypoint
from sandlot_worker.sandboxes.idle import IdleTracker
from sandlot_worker.sandboxes.instances import Instances, Saved
from sandlot_worker.sandboxes.records import SandboxRecord
from sandlot_worker.sandboxes.reports import Outcome, report_on, saved_in

log = structlog.get_logger()


class SandboxRunner:
    def __init__(
        self,
        record: SandboxRecord,
        machines: list[Machine],
        context: WorkerContext,
        send: Callable[[Report], None],
    ) -> None:
        self.record = record
        self.idle = IdleTracker(record.active_at)
        self.commands = CommandLog(record.order.sandbox_id, context.activity, context.reports)
        self._instances = Instances(context, machines, self.converge)
        self.meter = self._instances.meter
        self._changes = ChangeTracker(self.idle)
        self._capturer = Capturer(
            record, context.records, self._instances, self._changes, self._renew_watches
        )
        self._monitor = context.host.monitor
        self._records = context.records
        self._egress = context.egress
        self._lease = context.lease
        self._worker_key = context.worker_key
        self._was_fenced = self.is_fenced
        self._send = send
        self._converging: asyncio.Task[None] | None = None
        self._starting: asyncio.Task[None] | None = None
        self._saved_network = record.order.network
        # Something changed since the converging task last read the order.
        self._is_dirty = False
        # Set while calls may enter the VM.
        self._admits_calls = asyncio.Event()
        if machine := self._instances.alive(record.order.instance):
            if record.report and record.report.instance == machine.instance:
                machine.held = machine.held or record.report.held
            self.idle.watch_commands(machine)
            self.commands.catch_up(machine)

    def accept(self, order: Order) -> None:
        """Acts on a higher order, answers an equal one with the same report, ignores a lower."""
        known, report = self.record.order, self.record.report
        if order.rank > known.rank:
            self.record.order = order
            if self._starting and order.instance != known.instance:
                self._starting.cancel()
            # A wake counts as activity. So does a failed idle suspend, which would otherwise be
            # tried again at once. An idle delete's second order, after its commit, does not.
            is_undone = known.min_idle_s and not order.min_idle_s
            if order.goal != known.goal and (order.goal == Phase.RUNNING or is_undone):
                self.idle.touch()
            self.converge()
        elif order.rank == known.rank and not self._converging:
            # A failed operation is not tried again. A delete is, and so is an order without an
            # operation, which undoes a failed one.
            final = order.operation_id is not None and order.goal != Phase.GONE
            if report and report.rank == order.rank and (final or report.phase == order.goal):
                self._send(report)
            else:
                self.converge()

    @property
    def is_fenced(self) -> bool:
        """Whether the VM must stay paused, because another copy may be running elsewhere."""
        return self._lease.fences(self.record.order)

    def follow_lease(self) -> None:
        if self.is_fenced != self._was_fenced:
            self._was_fenced = not self._was_fenced
            self.converge()

    def converge(self) -> None:
        """Starts the converging task, or makes the running one go round again."""
        self._is_dirty = True
        self._admits_calls.clear()
        if self._converging is None:
            self._converging = asyncio.create_task(self._converge())

    async def enter(self) -> Machine | None:
        """Returns the VM for a call, after waiting out any capture, suspend or rollback."""
        while not self._admits_calls.is_set():
            await self._admits_calls.wait()
        return self._instances.get(self.record.order.instance)

    def idle_s(self) -> float:
        machine = self._instances.alive(self.record.order.instance)
        return time.time() - self.idle.active_at(machine.paused) if machine else 0

    def is_changed(self) -> bool:
        machine = self._instances.alive(self.record.order.instance)
        return machine is not None and self._changes.is_changed(machine)

    def save_activity(self) -> None:
        """Saves the time of the last activity, so that idleness survives a worker's restart."""
        if (active_at := self.idle.active_at(paused=True)) != self.record.active_at:
            self.record.active_at = active_at
            with suppress(OSError):
                self._records.save(self.record)

    async def stop(self) -> None:
        """Stops the runner's tasks, and leaves the VM as it is for the next worker process."""
        self._instances.detach()
        self.idle.stop_watching()
        self.commands.stop_watching()
        if converging := self._converging:
            converging.cancel()
            await asyncio.wait([converging])

    async def _converge(self) -> None:
        try:
            while self._is_dirty:
                self._is_dirty = False
                order = self.record.order
                with telemetry.span(
                    f"worker.{order.goal}",
                    order.traceparent,
                    sandbox_id=order.sandbox_id,
                    operation_id=order.operation_id,
                ):
                    self._report(order, await self._attempt(order))
        except OSError:
            # No report was sent, so the scheduler will send the order again.
            log.exception("could not save a record", sandbox_id=self.record.order.sandbox_id)
        finally:
            self._converging = None
            order = self.record.order
            # Keep calls out of a frozen VM, since their writes would be missing from its snapshot.
            # Also keep them out of a replacement VM that the scheduler has not recorded yet, since
            # the old VM may still be the one that stays.
            undecided = order.start and order.start.is_replacement
            if order.goal != Phase.FROZEN and not undecided:
                self._admits_calls.set()

    async def _attempt(self, order: Order) -> Outcome:
        """Returns the error, if there is one, so that it can be reported."""
        try:
            try:
                return await self._reach(order)
            finally:
                # An order that fails half way must not keep a fenced VM running.
                if self.is_fenced and (machine := self._instances.alive(order.instance)):
                    await machine.pause()
                    self._was_fenced = True
        except (Failed, LayerMissing, VolumeMissing) as error:
            return error
        except Exception as error:
            log.exception("an order failed")
            return Failed(Cause.WORKER_ERROR, repr(error))

    async def _reach(self, order: Order) -> Saved | None:
        """Takes the steps that the order's goal still needs. Each is safe to repeat."""
        if (recorder := self.commands.recorder) and (order.goal != Phase.RUNNING or order.start):
            # The VM is about to stop, perhaps for good.
            await recorder.catch_up()
            recorder.save()
        await self._instances.follow_volumes(order)
        if order.goal == Phase.GONE:
            self._refuse_unless_idle(order)
            crash_point("worker.release")
            await self._instances.destroy_all_but(None)
            return None
        if order.last_stored:
            await self._instances.rebase(*order.last_stored)
            self._changes.on_stored(order.last_stored[1])
        if order.start:
            await self._start(order, order.start)
        elif order.epoch:
            await self._instances.destroy_all_but(order.instance)
        if (machine := self._instances.alive(order.instance)) is None:
            ended = self._instances.get(order.instance)
            return await self._capture(order, ended) if ended and not order.capture else None
        if order.goal == Phase.RUNNING or not machine.paused:
            self.record.is_flushed = False
        if order.record:
            await self.commands.record(machine, order.epoch)
        await self._egress.enforce(order, machine.resources.network)
        if order.start and order.start.entrypoint and not machine.paused:
            await start_entrypoint(order, machine, self.commands, self._worker_key)
        self._release_if_asked(order, machine)
        if order.goal == Phase.PAUSED and not self.is_fenced:
            # A paused guest cannot write out its files for a commit or a delete.
            await self._capturer.flush_volumes(order, machine)
        saved = await self._capture(order, machine)
        self._was_fenced = self.is_fenced
        if order.goal != Phase.RUNNING or self._was_fenced or machine.held:
            await machine.pause()
        elif machine.paused or (saved and saved.capture):
            if machine.paused:
                await machine.resume()
            self._renew_watches(machine)
        if not machine.paused and order.size.disk_mib > machine.size.disk_mib:
            await machine.grow_disk(order.size.disk_mib)
        return saved

    def _renew_watches(self, machine: Machine) -> None:
        self.idle.renew_watch(machine)
        self.commands.renew_watch(machine)

    def _release_if_asked(self, order: Order, machine: Machine) -> None:
        """Ends a hold, if the order is a wake and the host has room again.

        Only an order that outranks the report of the hold can be such a wake.
        """
        reported = self.record.report
        is_asked = (
            order.goal == Phase.RUNNING
            and reported
            and reported.held
            and order.rank > reported.rank
        )
        if is_asked and machine.held and self._monitor.has_room_to_wake(machine.held):
            machine.held = None

    async def _start(self, order: Order, start: Start) -> None:
        assert order.instance is not None
        earlier = self.record.report
        # If this instance has been reported, it was started before. Starting it again would replace
        # a lost VM with a blank one.
        tried = earlier and earlier.instance == order.instance and not earlier.lacks_layer
        if tried:
            return
        if self._instances.get(order.instance):
            if (machine := self._instances.alive(order.instance)) and not machine.paused:
                await self._instances.finish_start(order, machine)
            return
        self._starting = asyncio.create_task(self._instances.start(order, start, order.instance))
        try:
            await self._starting
        except asyncio.CancelledError:
            if self._converging and self._converging.cancelling():
                raise
        except Failed:
            # The sync before a restart has closed the old VM's connections.
            if (old := self._instances.alive(start.disk_of)) and not old.paused:
                self._renew_watches(old)
            raise
        finally:
            self._starting = None
        crash_point("worker.started")
        self.idle.touch()
        if machine := self._instances.alive(order.instance):
            self._changes.on_start(machine, start)
            if start.layer_id:
                self.idle.watch_commands(machine)
                self.commands.watch(machine)

    async def _capture(self, order: Order, machine: Machine) -> Saved | None:
        if not (order.capture or order.captures_volumes):
            return None
        earlier = self.record.report
        if earlier and earlier.rank == order.rank and (saved := saved_in(earlier)):
            return saved  # A second capture would put different bytes under the same layer id.
        self._refuse_unless_idle(order)
        await self._resume_to_flush(order, machine)
        on_resumed = partial(self._admit_calls_during, order)
        saved = await self._capturer.capture(order, machine, on_resumed)
        if saved.capture:
            crash_point("worker.captured")
        return saved

    async def _resume_to_flush(self, order: Order, machine: Machine) -> None:
        """The fence and a rollback pause a writer at once, with its files still unwritten."""
        is_cut_short = machine.paused and not (self.record.is_flushed or machine.held)
        if not (is_cut_short and order.captures_volumes):
            return
        if not self.is_fenced:
            # If the guest does not answer, the flush says so.
            with suppress(Failed):
                await machine.resume()
            self._renew_watches(machine)
        elif order.goal == Phase.FROZEN or not order.capture:
            why = "it is frozen until its worker's lease is renewed, so its volumes are not whole"
            raise Failed(Cause.WORKER_ERROR, why)

    def _admit_calls_during(self, order: Order) -> None:
        """Lets calls in while a checkpoint is still being written out.

        Writing a layer takes seconds per GiB, and no caller asked for a checkpoint. A snapshot
        keeps calls out until it is written: after a crash the capture is repeated, and it must not
        include later calls.
        """
        if order.is_checkpoint and not (self._is_dirty or self.is_fenced):
            self._admits_calls.set()

    def _refuse_unless_idle(self, order: Order) -> None:
        """Fails an order of the idle timer if the sandbox has been used in the meantime."""
        alive = self._instances.alive(order.instance)
        if alive and order.min_idle_s is not None and self.idle_s() < order.min_idle_s:
            raise Failed(Cause.NOT_IDLE, "the sandbox has been used since it was found idle")

    def _report(self, order: Order, outcome: Outcome) -> None:
        if not self._instances.alive(order.instance):
            self._egress.release(order.sandbox_id)
        report = report_on(order, outcome, self._instances, self.record.report, self._was_fenced)
        self._save(order, report)
        self._send(report)
        if report.lacks_layer:
            log.info("asked for its snapshot to be fetched")
        else:
            log.info("reported", phase=report.phase, cause=report.failure and report.failure.cause)

    def _save(self, order: Order, report: Report) -> None:
        """Saves the report before it is sent. Raises if it must not be sent without being saved."""
        self.record.active_at = self.idle.active_at(paused=True)
        try:
            # Sync when a VM is replaced. After a power cut, a record that still named the old
            # instance would have the new one erased.
            replaces = order.start is not None and order.start.is_replacement
            self._records.save(replace(self.record, report=report), sync=replaces)
            self._saved_network = self.record.order.network
        except OSError:
            # Some reports bind the worker. Once the scheduler knows of a VM or a capture, a
            # restarted worker must not make a second one. Nor may it bring back a network policy
            # that the scheduler thinks is replaced.
            binding = order.start or saved_in(report) or order.network != self._saved_network
            if binding and not report.failure and order.goal != Phase.GONE:
                raise
            log.exception("could not save a record")
        self.record.report = report
