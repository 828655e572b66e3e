"""Takes the captures that a sandbox's orders ask for, once its guest has written out its files."""

import errno
from collections.abc import Callable

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol.messages import Order, Phase
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.volumes.mounting import flush_volumes
from sandlot_worker.sandboxes.changes import ChangeTracker
from sandlot_worker.sandboxes.instances import Instances, Saved, flush_all_files, flush_files
from sandlot_worker.sandboxes.records import RecordStore, SandboxRecord


class Capturer:
    def __init__(
        self,
        record: SandboxRecord,
        records: RecordStore,
        instances: Instances,
        changes: ChangeTracker,
        renew_watches: Callable[[Machine], None],
    ) -> None:
        self._record = record
        self._records = records
        self._instances = instances
        self._changes = changes
        self._renew_watches = renew_watches

    async def capture(
        self, order: Order, machine: Machine, on_resumed: Callable[[], None]
    ) -> Saved:
        """Without `order.capture`, it takes the volumes alone, and the machine may have ended."""
        unsynced = await self.flush_volumes(order, machine)
        if unsynced and machine.has_vm and not (order.capture or order.is_forced):
            raise unsynced
        self._save_record()
        if (layer_id := order.capture) is None:
            saved = await self._instances.commit(machine, order)
            return saved._replace(is_synced=not unsynced)
        if not order.captures_memory:
            await self._flush_all_files(order, machine)
        elif not machine.paused:
            await flush_files(machine, layer_id)
        await self._changes.before_capture(machine, layer_id, order.captures_memory)
        saved = await self._instances.capture(machine, layer_id, order, on_resumed)
        self._changes.after_capture(machine)
        return saved._replace(is_synced=not (unsynced and order.captures_memory))

    async def flush_volumes(self, order: Order, machine: Machine) -> Failed | None:
        """Returns why the guest's memory may still hold writes that its volumes lack."""
        if self._record.is_flushed or all(each.read_only for each in order.volumes):
            return None
        if machine.paused or not machine.has_vm:
            why = "its worker has paused it, so it cannot write out its files; wake it first"
            return Failed(Cause.WRONG_STATE, why)
        try:
            await flush_volumes(machine, order.volumes)
        except Failed as failure:
            return failure
        self._record.is_flushed = order.goal != Phase.RUNNING
        return None

    def _save_record(self) -> None:
        """Otherwise a restarted worker would follow the previous order, and let the VM run on."""
        try:
            self._records.save(self._record)
        except OSError as error:
            cause = Cause.HOST_DISK_FULL if error.errno == errno.ENOSPC else Cause.WORKER_ERROR
            raise Failed(cause, f"the worker cannot write: {error.strerror}") from error

    async def _flush_all_files(self, order: Order, machine: Machine) -> None:
        try:
            await flush_all_files(machine, for_good=order.goal == Phase.FROZEN)
        except Failed:
            self._renew_watches(machine)
            raise
