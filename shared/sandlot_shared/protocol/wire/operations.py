"""Operations, and the result of each kind."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from sandlot_shared.protocol.wire.base import OperationKind, OperationState


class TransferProgress(Struct, frozen=True):
    direction: Annotated[str, Meta(description="`store` or `fetch`; in the SDK also a copy's.")]
    done_bytes: int
    total_bytes: int


class OperationError(Struct, frozen=True):
    code: str
    message: str
    fault: str


class Operation(Struct, kw_only=True):
    id: str
    kind: str
    state: OperationState
    target_id: Annotated[str, Meta(description="A sandbox, snapshot, template, volume or batch.")]
    sandbox_id: Annotated[str | None, Meta(description="The target, if it is a sandbox.")] = None
    result: dict[str, Any] | None = None
    """Once it has succeeded, the fields of its kind's struct in `RESULT_OF_KIND`."""
    error: OperationError | None = None
    created_at: datetime
    finished_at: datetime | None = None
    progress: TransferProgress | None = None


class Result(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Of an operation that has nothing to report."""


class StartResult(Result, frozen=True, kw_only=True):
    source: Annotated[
        str | None,
        Meta(description="`warm_pool`, `base_snapshot`, `snapshot` or `boot`, if a VM started."),
    ] = None


class RollbackResult(StartResult, frozen=True, kw_only=True):
    kept_volumes: Annotated[
        list[str], Meta(description="New volumes, with the versions that the rollback replaced.")
    ] = []


class CaptureResult(Result, frozen=True, kw_only=True):
    frozen_ms: Annotated[float | None, Meta(description="How long the VM stood still.")] = None
    stored_bytes: Annotated[int | None, Meta(description="Added to the object store.")] = None


class SnapshotResult(CaptureResult, frozen=True, kw_only=True):
    snapshot_id: Annotated[
        str | None, Meta(description="Absent if the capture was for a build or a drain.")
    ] = None


class BuildResult(CaptureResult, frozen=True, kw_only=True):
    template: str
    version: str


class DeleteSnapshotResult(Result, frozen=True, kw_only=True):
    snapshot_id: str


class VolumeResult(Result, frozen=True, kw_only=True):
    volume_id: str


class CommitResult(Result, frozen=True, kw_only=True):
    version: Annotated[int, Meta(description="The same as before, if nothing had changed.")]
    stored_bytes: Annotated[int, Meta(description="Added to the object store.")]


class ChildError(Struct, frozen=True):
    sandbox_id: str
    code: str
    message: str
    fault: str


class ForkResult(Result, frozen=True, kw_only=True):
    sandbox_ids: Annotated[list[str], Meta(description="The children that run.")]
    errors: list[ChildError]


class MoveResult(Result, frozen=True, kw_only=True):
    region: str
    wake_id: Annotated[
        str | None, Meta(description="The operation that wakes it there, if it was running.")
    ] = None


RESULT_OF_KIND: dict[OperationKind, type[Result]] = {
    "create": StartResult,
    "batch": ForkResult,
    "pause": Result,
    "suspend": CaptureResult,
    "wake": StartResult,
    "snapshot": SnapshotResult,
    "fork": ForkResult,
    "rollback": RollbackResult,
    "resize": StartResult,
    "network": Result,
    "move": MoveResult,
    "delete": Result,
    "delete_snapshot": DeleteSnapshotResult,
    "copy": SnapshotResult,
    "build": BuildResult,
    "create_volume": VolumeResult,
    "commit": CommitResult,
    "delete_volume": VolumeResult,
}
