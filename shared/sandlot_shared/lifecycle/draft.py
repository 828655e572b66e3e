"""The events of one decision, as they are gathered."""

from datetime import datetime, timedelta
from typing import Any, Literal

from sandlot_shared import events
from sandlot_shared.events import Event, Failure
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.lifecycle.evolution import evolve
from sandlot_shared.lifecycle.state import Pending, Sandbox

_SNAPSHOT_KINDS: dict[str, Literal["manual", "checkpoint", "template"]] = {
    "checkpoint": "checkpoint",
    "build": "template",
}
# Nobody waits for a restore who could ask for it again.
_RESTORE_RETRIES = 3


class Draft:
    """The events decided so far, and the sandbox as they leave it."""

    def __init__(self, sandbox: Sandbox, now: datetime) -> None:
        self.sandbox = sandbox
        self.now = now
        self.events: list[Event] = []

    @property
    def first(self) -> Pending:
        return self.sandbox.operations[0]

    def emit(self, event: Event) -> None:
        self.events.append(event)
        self.sandbox = evolve(self.sandbox, event, self.now)

    def succeed(self, **result: Any) -> None:
        self.emit(events.OperationSucceeded(result, operation_id=self.first.id))

    def fail(self, failure: Failure) -> None:
        """Fail the first operation. A sandbox whose create fails has failed with it."""
        active = self.sandbox.active
        if active and active.options.reason == "worker_lost" and active.requeues < _RESTORE_RETRIES:
            self.emit(events.SandboxUnplaced(self.sandbox.epoch + 1, operation_id=active.id))
            return
        if self.sandbox.state == "creating":
            self.emit(events.SandboxFailed(failure, operation_id=self.first.id))
        self.emit(events.OperationFailed(failure, operation_id=self.first.id))

    def finish_delete(self) -> None:
        if self.sandbox.state != "deleted":
            self.keep_checkpoints(0, self.first.id)
            self.emit(events.SandboxDeleted(operation_id=self.first.id))
        self.succeed()

    def finish_network_change(self) -> None:
        network = self.first.options.network
        assert network is not None
        self.emit(events.SandboxNetworkChanged(network, operation_id=self.first.id))
        self.succeed()

    def finish_snapshot(self, **costs: float) -> None:
        """Give the sandbox's newest layer a name of its own."""
        pending, layer = self.first, self.sandbox.layer
        assert layer is not None
        options, ttl_s = pending.options, pending.options.ttl_s
        snapshot = events.Snapshot(
            id=sibling_id(Kind.SNAPSHOT, pending.id),
            name=options.name,
            kind=_SNAPSHOT_KINDS.get(options.reason, "manual"),
            layer=layer,
            created_at=self.now,
            expires_at=None if ttl_s is None else self.now + timedelta(seconds=ttl_s),
            template=options.template,
            tagged_at=dict.fromkeys(options.tags, self.now),
            pool_size=options.pool_size,
        )
        self.emit(events.SnapshotCreated(snapshot, operation_id=pending.id))
        self.keep_checkpoints(self.sandbox.spec.timers.checkpoints_kept, pending.id)
        if options.template:
            self.succeed(template=options.template, version=snapshot.id, **costs)
        else:
            self.succeed(snapshot_id=snapshot.id, **costs)

    def keep_checkpoints(self, count: int, operation_id: str | None) -> None:
        newest_first = [each for each in self.sandbox.snapshots[::-1] if each.kind == "checkpoint"]
        for checkpoint in newest_first[count:]:
            self.emit(events.SnapshotDeleted(checkpoint.id, operation_id=operation_id))
