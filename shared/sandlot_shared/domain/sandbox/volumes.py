"""A sandbox's part in its volumes: their leases, their commits, and copies of them.

A guest's memory holds the state of each mounted file system, so every capture of the VM includes
its writable volumes. A commit or a delete captures them alone:

    sandbox.volumes_captured, sandbox.volume_stored for each, sandbox.volumes_changed

The layers are stored one after another, and become versions together at the end.
"""

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.decider import Decision, FollowUp
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, Layer, Mount, VolumeLayer
from sandlot_shared.domain.id_kinds import Kind, numbered_id
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.volume import commands
from sandlot_shared.protocol.messages import Phase, Report
from sandlot_shared.protocol.transfers import Transfer, Transferred


def inherited(origin: Layer) -> tuple[Mount, ...]:
    """The mounts for a new sandbox from this layer. `on_create` makes the copies."""
    return tuple(replace(each, is_copy=not each.read_only) for each in origin.volumes)


def on_create(
    sandbox_id: str, tenant_id: str, spec: events.Spec, operation_id: str
) -> tuple[events.Spec, Decision]:
    """The spec with the sandbox's own copies in it, and the follow-ups that take its leases."""
    writer, mounts, follow_ups = commands.Writer(sandbox_id, spec.name), [], Decision()
    for slot, mount in enumerate(spec.volumes):
        if mount.is_copy:
            copy = replace(_copy_of(mount, slot, tenant_id, sandbox_id), deleted_with=sandbox_id)
            follow_ups.append(FollowUp(copy.id, commands.Open(copy, writer, operation_id)))
            mount = replace(mount, volume_id=copy.id, name=copy.name, version=0)
        elif not mount.read_only:
            lease = commands.Lease(writer, mount.version, operation_id)
            follow_ups.append(FollowUp(mount.volume_id, lease))
        mounts.append(mount)
    return replace(spec, volumes=tuple(mounts)), follow_ups


def holds_leases(sandbox: Sandbox) -> bool:
    """Whether it has, or may come to have, writes that follow its volumes' newest versions.

    A suspended sandbox does, since its memory fits no later version.
    """
    if sandbox.state == "failed":
        return bool(sandbox.left_disk_on) or any(map(sandbox.starts_vm, sandbox.operations))
    return sandbox.state != "deleted"


def follow_leases(draft: SandboxDraft, before: Sandbox) -> None:
    """The last step of each decision. A copy keeps its lease, since no other may write to it."""
    sandbox = draft.state
    held, holds = holds_leases(before), holds_leases(sandbox)
    for mount in sandbox.spec.volumes:
        if mount.is_copy:
            if sandbox.state == "deleted" != before.state:
                draft.send(mount.volume_id, commands.Discard(sandbox.id))
        elif mount.read_only:
            continue
        elif holds and not held:
            writer = commands.Writer(sandbox.id, sandbox.spec.name)
            draft.send(mount.volume_id, commands.Lease(writer, mount.version))
        elif held and not holds:
            draft.send(mount.volume_id, commands.Release(sandbox.id, _may_have_written(before)))


def observe_capture(draft: SandboxDraft, report: Report) -> None:
    """The worker's answer to a commit, or to the first order of a delete."""
    has_no_disk = report.phase == Phase.STOPPED and (
        report.failure is None or report.failure.cause == Cause.VM_LOST
    )
    if report.volume_layers is not None:
        record_capture(draft, report)
        _finish_if_stored(draft)
    elif has_no_disk and draft.first.kind == "delete" and draft.state.state == "failed":
        draft.finish_delete()  # Its caller knows that it has failed, and nothing is left to store.
    else:
        lost = Failure(Cause.VM_LOST, "the worker no longer has the sandbox's volumes")
        draft.fail(report.failure or lost)


def record_capture(draft: SandboxDraft, report: Report) -> None:
    asked, made = draft.state.volume_captures.values(), report.volume_layers or ()
    if asked:
        layer_ids = tuple(each for each in asked if each in made)
        is_synced, operation_id = report.is_synced, draft.first.id
        draft.emit(events.SandboxVolumesCaptured(layer_ids, is_synced, operation_id=operation_id))


def record_stored(draft: SandboxDraft, transfer: Transfer, report: Transferred) -> None:
    layer = VolumeLayer(
        id=transfer.layer_id,
        family=transfer.family,
        stored_bytes=report.stored_bytes,
        whole_bytes=report.whole_bytes,
    )
    draft.emit(events.SandboxVolumeStored(layer, operation_id=draft.first.id))
    _finish_if_stored(draft)


def commit(draft: SandboxDraft) -> tuple[Mount, ...]:
    """Makes versions of the layers that the active operation has stored. Returns the new mounts."""
    stored = {each.id: each for each in draft.first.stored_volumes}
    mounts = list(draft.state.spec.volumes)
    for slot, layer_id in draft.state.volume_captures.items():
        if layer := stored.get(layer_id):
            mounts[slot] = _with_version(draft, mounts[slot], layer)
        mounts[slot] = replace(mounts[slot], is_synced=draft.first.is_synced)
    return tuple(mounts)


def to_commit_first(sandbox: Sandbox) -> list[Mount]:
    """The volumes that a caller's rollback does not take back, and whose writes it must keep."""
    rollback = sandbox.operations[0]
    options, has_drives = rollback.options, sandbox.has_vm or sandbox.left_disk_on
    if not (isinstance(options, events.RollbackOptions) and has_drives):
        return []
    if rollback.is_restore or rollback.requeues:
        return []
    reverted = 0 if options.keep_volumes else len(options.origin.volumes)
    return [each for each in sandbox.spec.volumes[reverted:] if not each.read_only]


def revert(draft: SandboxDraft) -> list[str]:
    """Gives each volume the content with which a rollback's VM has started.

    That content becomes a new version. The version that it replaces lives on as a volume of its
    own, so a rollback discards nothing that was committed. Returns the names of those volumes.
    """
    sandbox, rollback = draft.state, draft.first
    mounts, kept = list(sandbox.mounts_for(rollback)), []
    for slot, (now, then) in enumerate(zip(sandbox.spec.volumes, mounts, strict=True)):
        if now.read_only or then.layer is None or then.layer == now.layer:
            continue
        if now.layer:
            copy = _copy_of(now, slot, sandbox.tenant_id, rollback.id)
            draft.send(copy.id, commands.Open(copy, None, rollback.id))
            kept.append(copy.name)
        mounts[slot] = _with_version(draft, now, then.layer, reverts=True)
    if tuple(mounts) != sandbox.spec.volumes:
        draft.emit(events.SandboxVolumesChanged(tuple(mounts), operation_id=rollback.id))
    return kept


def _finish_if_stored(draft: SandboxDraft) -> None:
    """A capture of the whole VM goes on with its own layer, and a delete with the VM's end."""
    active = draft.first
    if active.unstored_volumes or draft.state.capturing:
        return
    draft.emit(events.SandboxVolumesChanged(commit(draft), operation_id=active.id))
    if active.kind == "commit":
        draft.finish_commit()


def _with_version(
    draft: SandboxDraft, mount: Mount, layer: VolumeLayer, reverts: bool = False
) -> Mount:
    number = mount.version + 1
    version = commands.AddVersion(draft.state.id, number, layer, draft.first.id, reverts)
    draft.send(mount.volume_id, version)
    return replace(mount, version=number, layer=layer)


def _copy_of(mount: Mount, slot: int, tenant_id: str, made_for: str) -> events.Volume:
    """A caller cannot choose a name with `@`, so this one is always free."""
    return events.Volume(
        id=numbered_id(Kind.VOLUME, made_for, slot, mount.path),
        tenant_id=tenant_id,
        name=f"{mount.name.partition('@')[0]}@{made_for}",
        size_mib=mount.size_mib,
        layer=mount.layer,
        source_id=mount.volume_id,
    )


def _may_have_written(sandbox: Sandbox) -> bool:
    """Whether it may have writes that are not committed."""
    active = sandbox.active
    if active and active.stage == "worker" and active.kind == "delete" and active.wants_commit:
        return sandbox.has_unsynced_volumes
    return sandbox.has_vm or sandbox.state == "failed" or sandbox.has_unsynced_volumes
