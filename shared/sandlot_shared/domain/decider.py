"""What every resource has, and the shape of the pure functions that govern it.

A decider is two functions. `decide` takes the present state and a command, and returns events.
`evolve` takes a state and an event, and returns the next state. Time and ids are arguments.

A decision can also concern another resource: a sandbox's capture makes a snapshot, for example.
It then includes a `FollowUp`, a command that the store gives to the other resource's decider. The
events of both are committed together, or not at all.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Generic, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Cause, Code, RequestError
from sandlot_shared.domain.events import Event, Failure, Layer, Mount
from sandlot_shared.domain.operations import (
    MAX_PENDING_BYTES,
    MAX_PENDING_OPERATIONS,
    Pending,
    describe_operation,
)
from sandlot_shared.protocol import wire

CANCELED_BY_CALLER = Failure(Cause.CANCELED, "canceled by a caller")


class LayerUse(Struct, frozen=True):
    """A claim that keeps a layer in the object store. `stored` is false while it is being made."""

    id: str
    family: str
    public_layers: tuple[str, ...] = ()
    stored: bool = True

    @classmethod
    def of(cls, layer: Layer) -> Self:
        return cls(layer.id, layer.family, layer.public_layers)

    @classmethod
    def of_mounts(cls, mounts: Iterable[Mount]) -> list[Self]:
        return [cls(each.layer.id, each.layer.family) for each in mounts if each.layer]


class Resource(Struct, frozen=True, kw_only=True):
    """The state that one stream's events add up to."""

    id: str
    tenant_id: str
    version: int = 0
    operations: tuple[Pending, ...] = ()
    """In the order of their requests. Only the first can have started."""

    @property
    def active(self) -> Pending | None:
        """The operation that is being carried out."""
        if self.operations and self.operations[0].started_at:
            return self.operations[0]
        return None

    @property
    def waiting(self) -> Pending | None:
        """The first operation, if it has not started. That means that it waits for a worker."""
        if self.operations and not self.operations[0].started_at:
            return self.operations[0]
        return None

    @property
    def subject(self) -> str:
        """The `subject` of its events: the sandbox that they concern, or else its own id."""
        return self.id

    @property
    def layer_uses(self) -> dict[str, LayerUse]:
        """The layers that must not be collected on its account, by id."""
        return {}

    def pending(self, operation_id: str) -> Pending | None:
        return next((each for each in self.operations if each.id == operation_id), None)

    def with_requested(self, event: events.OperationRequested, at: datetime) -> Self:
        pending = Pending(
            event.operation_id, event.kind, at, event.traceparent, event.options, actor=event.actor
        )
        return replace(self, operations=(*self.operations, pending))

    def with_first(self, **changes: Any) -> Self:
        first, *rest = self.operations
        return replace(self, operations=(replace(first, **changes), *rest))

    def without(self, operation_id: str) -> Self:
        rest = tuple(each for each in self.operations if each.id != operation_id)
        return replace(self, operations=rest)


class FollowUp(Struct, frozen=True):
    """A command for another resource. If its decider refuses it, nothing at all is recorded."""

    target_id: str
    command: object


Decision = list[Event | FollowUp]
R = TypeVar("R", bound=Resource)
Evolve = Callable[[R | None, Event, datetime], R]


class Draft(Generic[R]):
    """A decision as it is gathered, and the state as its events so far leave it."""

    def __init__(self, evolve: Evolve[R], state: R, now: datetime) -> None:
        self._evolve = evolve
        self.state = state
        self.now = now
        self.decision: Decision = []

    @property
    def first(self) -> Pending:
        return self.state.operations[0]

    def emit(self, event: Event) -> None:
        self.decision.append(event)
        self.state = self._evolve(self.state, event, self.now)

    def send(self, target_id: str, command: object) -> None:
        self.decision.append(FollowUp(target_id, command))

    def succeed(self, result: wire.Result | None = None) -> None:
        fields = msgspec.to_builtins(result) if result else {}
        self.emit(events.OperationSucceeded(fields, operation_id=self.first.id))

    def fail(self, failure: Failure) -> None:
        self.emit(events.OperationFailed(failure, operation_id=self.first.id))

    def cancel(self, operation_id: str, why: Failure = CANCELED_BY_CALLER) -> None:
        self.emit(events.OperationCanceled(why, operation_id=operation_id))


def fold(
    evolve: Evolve[R], state: R | None, history: Iterable[tuple[Event, datetime]]
) -> tuple[R, dict[str, wire.Operation]]:
    """The state after these events, and each operation that they touched."""
    operations = {}
    for event, at in history:
        before, state = state, evolve(state, event, at)
        if event.operation_id is None:
            continue
        if isinstance(event, events.OperationEvent):
            holder = before if before and isinstance(event, events.OperationEnded) else state
            pending = holder.pending(event.operation_id)
            assert pending is not None
            operations[pending.id] = describe_operation(state.id, pending, event, at)
        elif isinstance(event, events.SandboxUnplaced | events.BuildUnplaced):
            pending = state.operations[0]
            operations[pending.id] = describe_operation(state.id, pending, event, at)
    assert state is not None, "a history is never empty"
    return state, operations


def check_operation_count(state: Resource, called: str) -> None:
    if len(state.operations) >= MAX_PENDING_OPERATIONS:
        message = f"has {MAX_PENDING_OPERATIONS} unfinished operations, the limit"
        raise RequestError(Code.TOO_MANY, f"{called} {message}")


def check_operation_bytes(state: Resource, called: str) -> None:
    if len(msgspec.json.encode(state.operations)) > MAX_PENDING_BYTES:
        message = f"would have over {MAX_PENDING_BYTES} bytes of unfinished operations, the limit"
        raise RequestError(Code.TOO_MANY, f"{called} {message}")


def already_running(pending: Pending) -> RequestError:
    message = f"the {pending.kind} {pending.id} is running, so it can no longer be canceled"
    return RequestError(Code.WRONG_STATE, message)
