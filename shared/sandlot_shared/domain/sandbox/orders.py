"""What a sandbox's worker and snapshotter should do now.

Orders come from the present state alone, so a replay of history repeats none.
"""

from sandlot_shared.domain.events import CreateOptions, RollbackOptions
from sandlot_shared.domain.operations import Pending
from sandlot_shared.domain.sandbox.capacity import built_in_template
from sandlot_shared.domain.sandbox.state import CAPTURING, Sandbox
from sandlot_shared.protocol.messages import Order, Start, VolumeOrder
from sandlot_shared.protocol.transfers import Transfer
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE


def order_for(sandbox: Sandbox) -> Order | None:
    if sandbox.worker_id is None:
        return None
    active, layer = sandbox.active, sandbox.layer
    starting = active if active and sandbox.starts_vm(active) else None
    capturing = sandbox.capturing if sandbox.has_vm else None
    only_if_idle = active is not None and active.options.reason == "idle"
    # Once its layer is stored, a fork or a pre-copy needs nothing more of this worker.
    current = sandbox.capturing if active and active.kind in CAPTURING else active
    return Order(
        sandbox_id=sandbox.id,
        epoch=sandbox.epoch,
        version=sandbox.goal_version,
        goal=sandbox.goal,
        size=sandbox.size_after(active),
        tenant_id=sandbox.tenant_id,
        instance=starting.id if starting else sandbox.instance,
        start=_start(sandbox, starting) if starting else None,
        capture=capturing.layer_id if capturing else None,
        captures_memory=capturing is None or capturing.wants_memory,
        is_checkpoint=capturing is not None
        and (capturing.options.reason == "checkpoint" or sandbox.precopying is not None),
        is_forced=active is not None and active.options.reason in ("idle", "timeout", "rollback"),
        min_idle_s=sandbox.spec.timers.idle_timeout_s if only_if_idle else None,
        last_stored=(layer.instance, layer.id) if layer else None,
        volumes=_volumes(sandbox, starting),
        network=sandbox.network,
        record=sandbox.spec.record,
        needs_lease=sandbox.spec.on_worker_lost == "restore"
        or sandbox.writes_volumes
        or bool(starting and sandbox.origin_of(starting)),
        operation_id=current.id if current else None,
        traceparent=current.traceparent if current else None,
    )


def transfer_for(sandbox: Sandbox) -> Transfer | None:
    active = sandbox.active
    if active is None or active.stage not in ("store", "fetch"):
        return None
    if transfer := _volume_transfer(sandbox, active):
        return transfer
    origin, parent = None, sandbox.layer
    if active.stage == "fetch":
        origin = sandbox.layer if sandbox.precopying else sandbox.origin_of(active)
        parent = active.precopy.layer if active.precopy else None
    return Transfer(
        direction="fetch" if origin else "store",
        sandbox_id=sandbox.id,
        operation_id=active.id,
        tenant_id=sandbox.tenant_id,
        family=origin.family if origin else sandbox.family,
        layer_id=origin.id if origin else active.layer_id,
        parent_id=parent.id if parent else None,
        is_precopy=sandbox.precopying is not None,
        memory=sandbox.restores_memory(active),
        traceparent=active.traceparent,
    )


def _volumes(sandbox: Sandbox, starting: Pending | None) -> tuple[VolumeOrder, ...]:
    """An order that follows a capture must not ask for it again: its bytes could differ."""
    mounts = sandbox.mounts_for(starting) if starting else sandbox.spec.volumes
    is_captured = sandbox.active is not None and sandbox.active.stage == "store"
    captures = {} if is_captured else sandbox.volume_captures
    return tuple(
        VolumeOrder(
            volume_id=mount.volume_id,
            path=mount.path,
            size_mib=mount.size_mib,
            read_only=mount.read_only,
            layer_id=mount.layer.id if mount.layer else None,
            capture=captures.get(slot),
        )
        for slot, mount in enumerate(mounts)
    )


def _volume_transfer(sandbox: Sandbox, active: Pending) -> Transfer | None:
    if active.stage == "fetch" and (layer_id := active.fetching_volume):
        mounts = sandbox.mounts_for(active)
        slot = next(n for n, e in enumerate(mounts) if e.layer and e.layer.id == layer_id)
        mount = mounts[slot]
        parent = active.precopy.layer.volumes[slot].layer if active.precopy else None
    elif active.unstored_volumes:
        layer_id = active.unstored_volumes[0]
        slot = next(n for n, each in sandbox.volume_captures.items() if each == layer_id)
        mount = sandbox.spec.volumes[slot]
        parent = mount.layer
    else:
        return None
    return Transfer(
        direction="fetch" if active.stage == "fetch" else "store",
        sandbox_id=sandbox.id,
        operation_id=active.id,
        tenant_id=sandbox.tenant_id,
        family=mount.family,
        layer_id=layer_id,
        parent_id=parent.id if parent else None,
        is_precopy=sandbox.precopying is not None,
        memory=False,
        traceparent=active.traceparent,
    )


def _start(sandbox: Sandbox, pending: Pending) -> Start:
    origin, options = sandbox.origin_of(pending), pending.options
    # A rollback may go to the state of another sandbox or a template, which has another hostname.
    is_foreign = isinstance(options, RollbackOptions) and not options.is_own
    recipe = sandbox.spec.recipe if pending.kind == "create" else None
    awaits = isinstance(options, CreateOptions | RollbackOptions) and options.awaits_entrypoint
    memory = sandbox.restores_memory(pending)
    lacks_entrypoint = recipe is not None or awaits or not memory
    return Start(
        layer_id=origin.id if origin else None,
        disk_of=None if origin else sandbox.instance,
        memory=memory,
        mounted_volumes=len(origin.volumes) if origin and memory else 0,
        recipe=recipe,
        template=built_in_template(sandbox.spec) or DEFAULT_TEMPLATE,
        is_create=pending.kind == "create",
        is_from_template=pending.kind == "create" and sandbox.spec.template_version is not None,
        new_identity=pending.kind == "create" or is_foreign,
        entrypoint=sandbox.spec.entrypoint and lacks_entrypoint,
    )
