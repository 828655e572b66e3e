"""How a sandbox changes its size.

A resize that needs more room waits for placement while the VM runs on. On its own worker the disk
then grows in place, or a new VM boots a copy of that disk while the old one stays paused, as in a
rollback. For another worker, a suspend goes ahead of the resize, which then starts from the layer.

The sandbox has its old size until `sandbox.resized`, which only a success records.
"""

from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import ResizeOptions
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.state import Sandbox
from sandlot_shared.domain.sizes import Size


def obstacle(sandbox: Sandbox, options: ResizeOptions) -> RequestError | None:
    size = sandbox.spec.size
    if (options.disk_mib or size.disk_mib) < size.disk_mib:
        why = f"disk_mib: a disk cannot shrink, and that of {sandbox.id} has {size.disk_mib} MiB"
        return RequestError(Code.INVALID_REQUEST, why)
    if options.restart or options.applied_to(size) == size:
        return None
    advice = "add restart: true (--restart)"
    if options.needs_boot(size):
        why = "cpus and memory_mib change at a boot, which keeps the files but ends all processes"
        return RequestError(Code.INVALID_REQUEST, f"{why}; {advice}")
    if sandbox.state == "failed" or sandbox.is_suspended_without_memory:
        why = f"sandbox {sandbox.id} has only its disk, so a resize boots it"
        return RequestError(Code.WRONG_STATE, f"{why}; {advice}")
    return None


def must_wake_first(sandbox: Sandbox) -> bool:
    """Its memory may hold files that are not on the disk yet, and a boot would drop them.

    A resize that has had the sandbox suspended never wakes it for this, so it cannot go in circles.
    """
    resize = sandbox.operations[0]
    if resize.kind != "resize" or resize.requeues:
        return False
    has_memory = sandbox.state == "suspended" and not sandbox.is_suspended_without_memory
    return has_memory and not sandbox.restores_memory(resize)


def wake_first(draft: SandboxDraft) -> None:
    draft.request_step("wake", events.WakeOptions(reason="resize"))


def place_running(draft: SandboxDraft, worker_id: str) -> None:
    """Placement has found room for an operation that makes a running sandbox larger."""
    sandbox, waiting = draft.state, draft.first
    if worker_id == sandbox.worker_id:
        draft.emit(events.OperationStarted(operation_id=waiting.id))
    elif waiting.kind == "resize":
        memory = sandbox.restores_memory(waiting)
        draft.request_step("suspend", events.SuspendOptions(reason="resize", memory=memory))


def would_leave_disk(sandbox: Sandbox, worker_id: str) -> bool:
    """Placement may have chosen another worker for a resize just before the VM ended."""
    return sandbox.operations[0].kind == "resize" and sandbox.left_disk_on not in (None, worker_id)


def record_size(draft: SandboxDraft, size: Size) -> None:
    if size != (previous := draft.state.spec.size):
        draft.emit(events.SandboxResized(size, previous, operation_id=draft.first.id))
