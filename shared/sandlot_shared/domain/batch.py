"""A batch: many creates that are alike, as one operation.

It is a fork without a parent. Its request fixes the ids of its children, the scheduler creates
them, and it ends when each runs or has failed. If it ends in any other way, they are deleted.
"""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.decider import CANCELED_BY_CALLER, Decision, Draft, LayerUse, Resource
from sandlot_shared.domain.events import BatchOptions, Failure
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.sandbox.commands import FinishFork
from sandlot_shared.domain.sandbox.state import Sandbox


class Batch(Resource, frozen=True, kw_only=True):
    @property
    def options(self) -> BatchOptions | None:
        """None once it has ended."""
        options = self.operations[0].options if self.operations else None
        return options if isinstance(options, BatchOptions) else None

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        """What a child starts from, since their source may be deleted before the last is made."""
        if (options := self.options) is None:
            return {}
        at = self.operations[0].requested_at
        create = Pending(self.operations[0].id, "create", at, options=options.create)
        return Sandbox(
            id=options.children[0],
            tenant_id=self.tenant_id,
            spec=options.child_spec,
            created_at=at,
            operations=(create,),
        ).layer_uses


class Start(Struct, frozen=True):
    batch_id: str
    tenant_id: str
    operation_id: str
    traceparent: str | None
    options: BatchOptions


class Abort(Struct, frozen=True):
    """The create of a child was refused."""

    failure: Failure


Command = Start | FinishFork | Abort | Cancel


def decide(batch: Batch | None, command: Command, now: datetime) -> Decision:
    if isinstance(command, Start):
        return [] if batch else _start(command)
    if batch is None or batch.active is None:
        return []
    draft = Draft(evolve, batch, now)
    match command:
        case FinishFork():
            draft.succeed(command.result)
        case Abort():
            draft.fail(command.failure)
        case Cancel():
            draft.cancel(batch.active.id, command.why or CANCELED_BY_CALLER)
    return draft.decision


def evolve(batch: Batch | None, event: events.Event, at: datetime) -> Batch:
    if isinstance(event, events.BatchRequested):
        return Batch(id=event.batch_id, tenant_id=event.tenant_id, version=1)
    assert batch is not None, "a stream opens with batch.requested"
    batch = replace(batch, version=batch.version + 1)
    match event:
        case events.OperationRequested():
            return batch.with_requested(event, at)
        case events.OperationStarted():
            return batch.with_first(started_at=at, stage="children")
        case events.OperationSucceeded() | events.OperationFailed() | events.OperationCanceled():
            return batch.without(event.operation_id)
    raise ValueError(f"{event.type} does not belong in a batch's stream")


def _start(command: Start) -> Decision:
    operation_id = command.operation_id
    return [
        events.BatchRequested(command.batch_id, command.tenant_id, operation_id=operation_id),
        events.OperationRequested(
            "batch", command.traceparent, command.options, operation_id=operation_id
        ),
        events.OperationStarted(operation_id=operation_id),
    ]
