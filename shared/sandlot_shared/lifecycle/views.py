"""The lifecycle as callers see it."""

from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec.structs import replace

from sandlot_shared import events, wire
from sandlot_shared.errors import FAULT
from sandlot_shared.lifecycle.evolution import evolve
from sandlot_shared.lifecycle.state import Pending, Sandbox


def describe(sandbox: Sandbox, region: str) -> wire.SandboxInfo:
    spec, failure = sandbox.spec, sandbox.failure
    return wire.SandboxInfo(
        id=sandbox.id,
        name=spec.name,
        state=sandbox.state,
        cause=failure.cause if failure else None,
        fault=FAULT[failure.cause] if failure else None,
        message=failure.message if failure else None,
        template=spec.template,
        cpus=spec.size.cpus,
        memory_mib=spec.size.memory_mib,
        disk_mib=spec.size.disk_mib,
        env_names=list(spec.env_names),
        metadata=spec.metadata,
        network=msgspec.to_builtins(spec.network),
        public_ports=list(spec.public_ports),
        port_host=spec.port_host,
        on_worker_lost=spec.on_worker_lost,
        newest_snapshot_id=sandbox.newest_snapshot_id,
        region=region,
        created_at=sandbox.created_at,
        snapshot_id=spec.snapshot_id,
        parent_id=spec.parent_id,
        timeout_at=sandbox.timeout_at,
        **msgspec.structs.asdict(spec.timers),
    )


def describe_snapshot(sandbox: Sandbox, snapshot: events.Snapshot) -> wire.SnapshotInfo:
    return wire.SnapshotInfo(
        id=snapshot.id,
        name=snapshot.name,
        kind=snapshot.kind,
        sandbox_id=sandbox.id,
        template=snapshot.template or sandbox.spec.template,
        stored_bytes=snapshot.layer.stored_bytes,
        created_at=snapshot.created_at,
        expires_at=snapshot.expires_at,
        **msgspec.structs.asdict(sandbox.spec.size),
    )


def fold(
    sandbox: Sandbox | None, history: Iterable[tuple[events.Event, datetime]]
) -> tuple[Sandbox, dict[str, wire.Operation]]:
    """The sandbox after these events, and each operation that they touched."""
    operations = {}
    for event, at in history:
        before, sandbox = sandbox, evolve(sandbox, event, at)
        if isinstance(event, events.OperationEvent):
            holder = before if before and isinstance(event, events.OperationEnded) else sandbox
            pending = next(each for each in holder.operations if each.id == event.operation_id)
            operations[pending.id] = _operation(sandbox.id, pending, event, at)
    assert sandbox is not None, "a history is never empty"
    return sandbox, operations


def _operation(
    sandbox_id: str, pending: Pending, last: events.OperationEvent, at: datetime
) -> wire.Operation:
    operation = wire.Operation(
        id=pending.id,
        kind="build" if pending.options.reason == "build" else pending.kind,
        state="running" if pending.started_at else "queued",
        sandbox_id=sandbox_id,
        created_at=pending.requested_at,
    )
    return with_outcome(operation, last, at)


def with_outcome(operation: wire.Operation, last: object, at: datetime) -> wire.Operation:
    """As it is after its latest event."""
    if isinstance(last, events.OperationSucceeded):
        return replace(operation, state="succeeded", result=last.result, finished_at=at)
    if isinstance(last, events.OperationFailed | events.OperationCanceled):
        cause, message = last.failure.cause, last.failure.message
        state = "failed" if isinstance(last, events.OperationFailed) else "canceled"
        error = wire.OperationError(cause, message, FAULT[cause])
        return replace(operation, state=state, error=error, finished_at=at)
    return operation
