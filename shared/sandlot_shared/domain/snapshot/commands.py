"""What can be asked of a snapshot, besides the commands in `domain.commands`."""

from msgspec import Struct

from sandlot_shared.domain.events import CopyOptions, Snapshot


class Create(Struct, frozen=True):
    """From the sandbox or the template whose operation has stored the layer."""

    snapshot: Snapshot
    operation_id: str | None = None


class Copy(Struct, frozen=True):
    """Make this snapshot from another region's layer."""

    snapshot_id: str
    tenant_id: str
    operation_id: str
    traceparent: str | None
    options: CopyOptions


class StartCopy(Struct, frozen=True):
    """With the snapshotter beside this worker. None means that no worker is live."""

    worker_id: str | None


class Delete(Struct, frozen=True):
    """A caller's delete, which is an operation."""

    operation_id: str
    traceparent: str | None = None


class Discard(Struct, frozen=True):
    """A sandbox no longer keeps this checkpoint. The id is of the operation that led to that."""

    operation_id: str | None = None
