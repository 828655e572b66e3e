"""What a sandbox waits for and what it holds, in the terms of placement."""

from msgspec.structs import replace

from sandlot_shared.domain.events import ForkOptions, Spec
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.placement import Demand, Holding, LeftDisk, Origin, Reservation
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.sizes import Size


def demand_of(sandbox: Sandbox | None) -> Demand | None:
    if not (sandbox and (waiting := sandbox.waiting) and (deadline := sandbox.queue_deadline)):
        return None
    origin = None
    if layer := sandbox.origin_of(waiting):
        memory, ahead = sandbox.restores_memory(waiting), waiting.precopy
        origin = Origin(
            layer.id, layer.worker_id, layer.capture, memory, ahead.worker_id if ahead else None
        )
    return Demand(
        target_id=sandbox.id,
        operation_id=waiting.id,
        tenant_id=sandbox.tenant_id,
        size=_size_during(sandbox, waiting),
        holding=_holding(sandbox, waiting),
        volume_mib=_volume_mib(sandbox.spec) if sandbox.spec.volumes else None,
        requested_at=waiting.requested_at,
        deadline=deadline,
        origin=origin,
        template=built_in_template(sandbox.spec),
        is_rescue=waiting.is_rescue,
        left_disk=_left_disk(sandbox, waiting),
        disk_is_counted=sandbox.has_disk,
        traceparent=waiting.traceparent,
    )


def reservation_of(sandbox: Sandbox | None) -> Reservation | None:
    if not (sandbox and sandbox.has_disk):
        return None
    # A VM that comes back with its lost worker already runs, whatever the limits are by now.
    active = sandbox.active
    starting = active if active and sandbox.reserved_on and sandbox.needs_room(active) else None
    return Reservation(
        sandbox.tenant_id,
        sandbox.reserved_on,
        _size_during(sandbox, active),
        checks_worker=starting is not None,
        checks_quota=starting is not None and not starting.is_rescue,
    )


def reserved_size(spec: Spec) -> Size:
    """Its disk counts with its writable volumes. Readers share the one copy in the layer cache."""
    if not spec.volumes:
        return spec.size
    return replace(spec.size, disk_mib=spec.size.disk_mib + _volume_mib(spec))


def built_in_template(spec: Spec) -> str | None:
    """The template that a worker must have for this spec. Any other origin it can fetch."""
    is_stored = spec.template_version or spec.recipe or spec.snapshot_id or spec.parent_id
    return None if is_stored else spec.template


def planned_children(sandbox: Sandbox | None) -> set[str]:
    """The ids of the children of its unfinished forks."""
    options = [each.options for each in sandbox.operations] if sandbox else []
    return {child for each in options if isinstance(each, ForkOptions) for child in each.children}


def places_wanted(before: Sandbox | None, after: Sandbox) -> int:
    """The places that a change takes in the tenant's queue. A fork takes its children's at once."""
    joins = after.waiting is not None and not (before and before.waiting)
    return joins + len(planned_children(after) - planned_children(before))


def _size_during(sandbox: Sandbox, pending: Pending | None) -> Size:
    """A VM or a disk that it already has stays until the operation has succeeded."""
    if (size := sandbox.size_after(pending)) == sandbox.spec.size:
        return reserved_size(sandbox.spec)
    if sandbox.has_vm:
        size = size.at_least(sandbox.spec.size)
    return reserved_size(replace(sandbox.spec, size=size))


def _holding(sandbox: Sandbox, waiting: Pending) -> Holding | None:
    size = reserved_size(sandbox.spec)
    if sandbox.has_vm:
        return Holding(sandbox.worker_id, size, sandbox.restores_memory(waiting))
    is_resized = sandbox.size_after(waiting) != sandbox.spec.size
    return Holding(None, size) if sandbox.has_disk and is_resized else None


def _volume_mib(spec: Spec) -> int:
    return sum(each.size_mib for each in spec.volumes if not each.read_only)


def _left_disk(sandbox: Sandbox, waiting: Pending) -> LeftDisk | None:
    if sandbox.has_vm:
        return LeftDisk(sandbox.worker_id, may_leave=False) if waiting.kind != "resize" else None
    may_leave = waiting.kind == "rollback" and (waiting.is_restore or sandbox.is_lost)
    if not sandbox.instance or (may_leave and not sandbox.left_disk_on):
        return None
    return LeftDisk(sandbox.worker_id, may_leave)
