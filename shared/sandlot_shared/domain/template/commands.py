"""What can be asked of a template, besides the commands in `domain.commands`."""

from msgspec import Struct

from sandlot_shared.domain.events import BuildOptions, Failure, Layer
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.wire import CaptureResult


class Build(Struct, frozen=True):
    """Queue a build. The first one of a name opens the template's stream."""

    template_id: str
    tenant_id: str
    name: str
    operation_id: str
    traceparent: str | None
    options: BuildOptions


class Open(Struct, frozen=True):
    """Open the stream of a template that only other regions have built, so that it can change."""

    template_id: str
    tenant_id: str
    name: str


class Captured(Struct, frozen=True, kw_only=True):
    """A layer that can become a version, with what is known of the VM that it was taken of."""

    layer: Layer
    size: Size
    made_from: str
    costs: CaptureResult


class FinishCapture(Struct, frozen=True):
    """From a sandbox: the capture that a build asked of it has ended."""

    capture_id: str
    outcome: Captured | Failure


class Change(Struct, frozen=True):
    """Give this version a tag, or the pool a size. None leaves each as it is."""

    snapshot_id: str
    tag: str | None
    pool_size: int | None
    is_foreign: bool = False
    """Another region has built the version, so this stream does not have it."""
    latest_id: str | None = None
    """The version that the default tag means, which another region may have given."""


class Untag(Struct, frozen=True):
    """Take the tag from every version that has had it, so that it falls back to no earlier one."""

    tag: str
    snapshot_id: str | None = None
    """The version that the tag means, which another region may have given."""


class RemoveVersion(Struct, frozen=True):
    """From the version's snapshot, which is being deleted."""

    snapshot_id: str
    operation_id: str | None = None
