"""All that the history of one sandbox adds up to."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from sandlot_shared.errors import Cause
from sandlot_shared.events import Capture, Failure, Layer, Options, Snapshot, Spec
from sandlot_shared.id_kinds import Kind, sibling_id
from sandlot_shared.messages import Phase
from sandlot_shared.wire import NetworkPolicy, OperationKind, SandboxState

Stage = Literal["worker", "store", "fetch", "children"]
"""Whose turn it is: the worker's, the snapshotter's, or that of a fork's children."""

CAPTURING: tuple[OperationKind, ...] = ("suspend", "snapshot", "fork")
RESCUE_PATIENCE_S = 3600


class Pending(Struct, frozen=True):
    """An operation that has not ended."""

    id: str
    kind: OperationKind
    requested_at: datetime
    traceparent: str | None = None
    options: Options = Options()
    started_at: datetime | None = None
    """Of its present stage."""
    stage: Stage = "worker"
    capture: Capture | None = None
    fetches: int = 0
    requeued_at: datetime | None = None
    requeues: int = 0

    @property
    def is_rescue(self) -> bool:
        """It brings back a sandbox that we took away, so it goes first and passes any quota."""
        return self.options.reason in ("drain", "worker_lost")

    @property
    def layer_id(self) -> str:
        """Of the layer that it makes, if it makes one."""
        return sibling_id(Kind.LAYER, self.id)


class LayerUse(Struct, frozen=True):
    id: str
    family: str
    public_layers: tuple[str, ...] = ()
    stored: bool = True


class Sandbox(Struct, frozen=True, kw_only=True):
    id: str
    tenant_id: str
    spec: Spec
    created_at: datetime
    version: int = 0
    state: SandboxState = "creating"
    failure: Failure | None = None
    failed_from: SandboxState | None = None
    newest_snapshot_id: str | None = None
    operations: tuple[Pending, ...] = ()
    """In the order of their requests. Only the first can have started."""
    worker_id: str | None = None
    """Of the last placement. It stays after the end, for orders that clean up."""
    epoch: int = 0
    goal: Phase = Phase.GONE
    goal_version: int = 0
    instance: str | None = None
    """Its VM, or after a failure the VM whose disk is left."""
    layer: Layer | None = None
    """What it is suspended in, or else what its next capture rests on."""
    snapshots: tuple[Snapshot, ...] = ()
    awake_since: datetime | None = None
    stopped_at: datetime | None = None
    """When it was last suspended, or failed."""
    timeout_used_s: float = 0
    timeout_fired_at: datetime | None = None
    checkpointed_at: datetime | None = None

    @property
    def has_vm(self) -> bool:
        return self.state in ("running", "paused")

    @property
    def ending(self) -> bool:
        return self.state == "deleted" or any(each.kind == "delete" for each in self.operations)

    @property
    def active(self) -> Pending | None:
        """The operation that is being carried out."""
        if self.operations and self.operations[0].started_at:
            return self.operations[0]
        return None

    @property
    def waiting(self) -> Pending | None:
        """The operation that waits for capacity. Nothing else keeps the first from starting."""
        if self.operations and not self.operations[0].started_at:
            return self.operations[0]
        return None

    @property
    def queue_deadline(self) -> datetime | None:
        if not self.waiting:
            return None
        timeout_s = max(self.spec.queue_timeout_s, RESCUE_PATIENCE_S * self.waiting.is_rescue)
        since = self.waiting.requeued_at or self.waiting.requested_at
        return since + timedelta(seconds=timeout_s)

    @property
    def is_lost(self) -> bool:
        cause = self.failure and self.failure.cause
        return self.state == "failed" and cause == Cause.WORKER_LOST

    @property
    def timeout_at(self) -> datetime | None:
        timeout_s = self.spec.timers.timeout_s
        if timeout_s is None or self.awake_since is None:
            return None
        return self.awake_since + timedelta(seconds=timeout_s - self.timeout_used_s)

    @property
    def reserved_on(self) -> str | None:
        """The worker whose capacity it takes."""
        starting = self.active is not None and self.starts_vm(self.active)
        return self.worker_id if self.has_vm or starting or self.state == "creating" else None

    @property
    def network(self) -> NetworkPolicy:
        """What its worker is to enforce now."""
        return (self.active and self.active.options.network) or self.spec.network

    @property
    def coming_network(self) -> NetworkPolicy:
        """Once the operations that are queued have succeeded."""
        queued = (each.options.network for each in reversed(self.operations))
        return next(filter(None, queued), self.spec.network)

    @property
    def family(self) -> str:
        return self.layer.family if self.layer else self.id

    @property
    def capturing(self) -> Pending | None:
        """The active operation, while its layer is being made or stored."""
        active = self.active
        makes_layer = active and (active.kind in CAPTURING or active.options.foreign)
        return active if active and makes_layer and active.stage != "children" else None

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        """The layers that must not be collected on its account."""
        layers = [self.layer, *(each.options.origin for each in self.operations)]
        layers += [snapshot.layer for snapshot in self.snapshots]
        uses = [LayerUse(each.id, each.family, each.public_layers) for each in layers if each]
        if capturing := self.capturing:
            foreign = capturing.options.foreign
            beneath = foreign.layer.public_layers if foreign else ()
            uses.insert(0, LayerUse(capturing.layer_id, self.family, beneath, stored=False))
        return {use.id: use for use in uses}

    def starts_vm(self, pending: Pending) -> bool:
        return pending.kind in ("create", "rollback") or (
            pending.kind == "wake" and not self.has_vm
        )

    def origin_of(self, pending: Pending) -> Layer | None:
        """The layer from which an operation starts its VM."""
        if pending.kind == "wake":
            return self.layer if self.state == "suspended" else None
        return pending.options.origin
