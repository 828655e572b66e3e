"""A decision about a sandbox, with the steps that several commands share."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import CANCELED_BY_CALLER, Draft
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, SnapshotKind, SnapshotOptions
from sandlot_shared.domain.id_kinds import Kind, derived_id, sibling_id
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.sandbox.evolution import evolve
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.snapshot.commands import Create, Discard
from sandlot_shared.domain.template.commands import Captured, FinishCapture
from sandlot_shared.domain.volume.commands import FinishCommit
from sandlot_shared.protocol import wire

# No caller waits for a restore, so none could ask for it again after a failure.
_RESTORE_RETRIES = 3


class SnapshotRef(Struct, frozen=True):
    """A manual snapshot or a checkpoint that was taken of the sandbox, and still exists."""

    id: str
    kind: SnapshotKind
    layer_id: str


class SandboxDraft(Draft[Sandbox]):
    def __init__(self, sandbox: Sandbox, now: datetime, snapshots: Sequence[SnapshotRef]) -> None:
        super().__init__(evolve, sandbox, now)
        self.snapshots = list(snapshots)

    def new_operation_id(self) -> str:
        """For an operation that this decision starts by itself.

        The time is part of it, because versions are used again after a restore from a backup.
        """
        sandbox, at = self.state, self.now.isoformat()
        return derived_id(Kind.OPERATION, sandbox.region, f"{sandbox.id} {sandbox.version}", at)

    def request_step(self, kind: wire.OperationKind, options: events.Options) -> None:
        """For a step of our own. It passes the queue's limits, since no caller could repeat it."""
        operation_id = self.new_operation_id()
        self.emit(events.OperationRequested(kind, None, options, operation_id=operation_id))

    def fail(self, failure: Failure) -> None:
        """Fails the first operation. A sandbox whose create fails has failed with it."""
        first, active = self.first, self.state.active
        if active and active.is_restore and active.requeues < _RESTORE_RETRIES:
            self.emit(events.SandboxUnplaced(self.state.epoch + 1, operation_id=active.id))
            return
        if self.state.state == "creating":
            self.emit(events.SandboxFailed(failure, operation_id=first.id))
        if first.kind == "delete" and first.stage != "worker" and failure.cause != Cause.NOT_IDLE:
            why = (
                f"its volumes are not stored, so it is not deleted: {failure.message}; delete it "
                "again, or with commit=false (--no-commit) to drop its uncommitted writes"
            )
            failure = Failure(failure.cause, why)
        super().fail(failure)
        self._tell_template(first, failure)
        self._tell_volume(first, failure)
        self._give_up_resize(first, failure)
        self._give_up_rollback(first, failure)

    def cancel(self, operation_id: str, why: Failure = CANCELED_BY_CALLER) -> None:
        pending = self.state.pending(operation_id)
        assert pending is not None
        super().cancel(operation_id, why)
        self._tell_template(pending, why)
        self._tell_volume(pending, why)

    def finish_delete(self) -> None:
        if self.state.state != "deleted":
            self.keep_checkpoints(0, self.first.id)
            self.emit(events.SandboxDeleted(operation_id=self.first.id))
        self.succeed()

    def finish_commit(self) -> None:
        commit = self.first
        (slot,) = self.state.volumes_to_commit(commit)
        stored_bytes = sum(each.stored_bytes for each in commit.stored_volumes)
        version = self.state.spec.volumes[slot].version
        self.succeed(wire.CommitResult(version=version, stored_bytes=stored_bytes))
        self._tell_volume(commit, stored_bytes)

    def finish_network_change(self) -> None:
        options = self.first.options
        assert isinstance(options, events.NetworkOptions)
        self.emit(events.SandboxNetworkChanged(options.network, operation_id=self.first.id))
        self.succeed()

    def finish_snapshot(self, frozen_ms: float, stored_bytes: int) -> None:
        """Makes a snapshot of the sandbox's newest layer, or hands that layer to a build."""
        pending, sandbox, snapshot_id = self.first, self.state, None
        options = pending.options
        assert isinstance(options, SnapshotOptions) and sandbox.layer
        if not options.template_id:
            snapshot_id = sibling_id(Kind.SNAPSHOT, pending.id)
            kind: SnapshotKind = "checkpoint" if options.reason == "checkpoint" else "manual"
            self.create_snapshot(snapshot_id, kind, self.now, pending.id, options)
        self.succeed(
            wire.SnapshotResult(
                snapshot_id=snapshot_id, frozen_ms=frozen_ms, stored_bytes=stored_bytes
            )
        )
        captured = Captured(
            layer=replace(sandbox.layer, volumes=()),
            size=sandbox.spec.size,
            made_from=sandbox.spec.template,
            costs=wire.CaptureResult(frozen_ms=frozen_ms, stored_bytes=stored_bytes),
        )
        self._tell_template(pending, captured)

    def create_snapshot(
        self,
        snapshot_id: str,
        kind: SnapshotKind,
        created_at: datetime,
        operation_id: str | None = None,
        options: SnapshotOptions | None = None,
    ) -> None:
        """Of the sandbox's newest layer. The oldest checkpoint may have to go for it."""
        sandbox, ttl_s = self.state, options.ttl_s if options else None
        assert sandbox.layer is not None
        snapshot = events.Snapshot(
            id=snapshot_id,
            tenant_id=sandbox.tenant_id,
            name=options.name if options else None,
            kind=kind,
            layer=sandbox.layer,
            size=sandbox.layer_size or sandbox.spec.size,
            made_from=sandbox.spec.template,
            created_at=created_at,
            expires_at=None if ttl_s is None else created_at + timedelta(seconds=ttl_s),
            sandbox_id=sandbox.id,
        )
        self.send(snapshot_id, Create(snapshot, operation_id))
        self.snapshots.append(SnapshotRef(snapshot_id, kind, sandbox.layer.id))
        self.keep_checkpoints(sandbox.spec.timers.checkpoints_kept, operation_id)

    def keep_checkpoints(self, count: int, operation_id: str | None) -> None:
        newest_first = [each for each in self.snapshots[::-1] if each.kind == "checkpoint"]
        for checkpoint in newest_first[count:]:
            self.send(checkpoint.id, Discard(operation_id))
            self.snapshots.remove(checkpoint)

    def _give_up_resize(self, failed: Pending, failure: Failure) -> None:
        """A resize fails with the step ahead of it, and wakes a sandbox that it has suspended."""
        sandbox = self.state
        if failed.options.reason == "resize" and sandbox.waiting and self.first.kind == "resize":
            self.fail(failure)
        elif failed.kind == "resize" and failed.requeues and sandbox.state == "suspended":
            self.request_step("wake", events.WakeOptions(reason="resize_failed"))

    def _give_up_rollback(self, failed: Pending, failure: Failure) -> None:
        """A rollback fails with a commit ahead of it, unless nothing was left to commit."""
        if failed.options.reason != "rollback" or failure.cause == Cause.VM_LOST:
            return
        behind = self.state.waiting
        if behind and "rollback" in (behind.kind, behind.options.reason):
            self.fail(failure)

    def _tell_volume(self, ended: Pending, outcome: int | Failure) -> None:
        if isinstance(ended.options, events.CommitOptions) and ended.options.volume_id:
            self.send(ended.options.volume_id, FinishCommit(ended.id, outcome))

    def _tell_template(self, ended: Pending, outcome: Captured | Failure) -> None:
        if isinstance(ended.options, SnapshotOptions) and ended.options.template_id:
            self.send(ended.options.template_id, FinishCapture(ended.id, outcome))
