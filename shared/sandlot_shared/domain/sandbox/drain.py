"""How a sandbox leaves a worker that is being drained."""

from collections.abc import Sequence

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, Options
from sandlot_shared.domain.placement import Demand, Origin, Worker, after_placing, place
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.capacity import reserved_size
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.requests import request
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.protocol import wire

# After so many have failed or given way, the sandbox is moved without one.
MAX_PRECOPIES = 2


def destination_for(sandbox: Sandbox, source: Worker, fleet: Sequence[Worker]) -> str | None:
    """Where the sandbox would be woken if it were suspended now. Nothing is reserved there."""
    status = source.status
    capture = events.Capture(
        frozen_ms=0,
        architecture=status.architecture,
        compatibility=status.compatibility,
        cpu_features=status.cpu_features,
        platform=status.vmm,
    )
    demand = replace(_room_for(sandbox), origin=Origin("", source.id, capture))
    choice = place(demand, [each for each in fleet if not each.status.store_error])
    return choice.id if isinstance(choice, Worker) else None


def heading_for(sandbox: Sandbox) -> str | None:
    """The destination of its move, from the start of the pre-copy until the wake has ended."""
    named = (e.precopy.worker_id if e.precopy else e.destination for e in sandbox.operations)
    return next(filter(None, named), None)


def after_arrival(destination: Worker, sandbox: Sandbox) -> Worker:
    return after_placing(destination, _room_for(sandbox))


def _room_for(sandbox: Sandbox) -> Demand:
    at = sandbox.created_at
    return Demand(sandbox.id, "", sandbox.tenant_id, reserved_size(sandbox.spec), at, at)


def move(draft: SandboxDraft, command: commands.Move) -> None:
    """Begins with a pre-copy, if there is a destination: a capture that is stored, and fetched
    there, while the sandbox runs on. The suspend and the wake then carry only what has changed.

    There is one round, so a guest that writes faster than it is copied cannot prolong its move.
    """
    sandbox, destination = draft.state, command.destination
    is_free = not sandbox.operations or (sandbox.precopying and not destination)
    if not (sandbox.has_vm and sandbox.worker_id == command.worker_id and is_free):
        return
    if destination and sandbox.state == "running" and sandbox.precopies < MAX_PRECOPIES:
        _request(draft, "snapshot", events.SnapshotOptions(reason="drain", destination=destination))
    else:
        _suspend_and_wake(draft, None)


def fetch_precopy(draft: SandboxDraft) -> None:
    """The pre-copy's layer is stored. If the VM has ended meanwhile, there is nothing to move."""
    if draft.state.has_vm:
        draft.emit(events.SandboxFetching(operation_id=draft.first.id))
    else:
        _succeed_precopy(draft)


def continue_precopy(draft: SandboxDraft) -> None:
    """The destination has fetched a layer: the sandbox's own first, and then each volume's."""
    precopy, layer = draft.first, draft.state.layer
    assert precopy.destination and layer
    turns = [None, *dict.fromkeys(each.layer.id for each in layer.volumes if each.layer)]
    if left := turns[turns.index(precopy.fetching_volume) + 1 :]:
        draft.emit(events.SandboxFetching(left[0], operation_id=precopy.id))
    else:
        _succeed_precopy(draft)
        _suspend_and_wake(draft, events.Precopy(precopy.destination, layer))


def cancel_precopy_if_in_the_way(draft: SandboxDraft) -> None:
    """No operation waits for a pre-copy, and nor does the suspend of a sandbox that is held.

    The capture of a VM that has ended is stored all the same, since it is the newest state.
    """
    sandbox = draft.state
    if sandbox.precopying and sandbox.has_vm and (sandbox.held or len(sandbox.operations) > 1):
        why = "the sandbox is held" if sandbox.held else "it gave way to the operation behind it"
        draft.cancel(draft.first.id, Failure(Cause.CANCELED, why))


def _succeed_precopy(draft: SandboxDraft) -> None:
    layer = draft.state.layer
    assert layer
    stored_bytes = layer.stored_bytes + sum(e.stored_bytes for e in draft.first.stored_volumes)
    draft.succeed(wire.SnapshotResult(frozen_ms=layer.capture.frozen_ms, stored_bytes=stored_bytes))


def _suspend_and_wake(draft: SandboxDraft, precopy: events.Precopy | None) -> None:
    """A paused sandbox stays suspended, since a wake would let it run."""
    _request(draft, "suspend", Options(reason="drain"))
    if draft.state.state == "running":
        _request(draft, "wake", events.WakeOptions(reason="drain", precopy=precopy))


def _request(draft: SandboxDraft, kind: wire.OperationKind, options: Options) -> None:
    request(draft, commands.Request(kind, draft.new_operation_id(), None, options))
