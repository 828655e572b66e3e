"""What can be asked of a volume, and what a volume asks of its writer."""

from msgspec import Struct

from sandlot_shared.domain.events import Failure, Volume, VolumeLayer


class Writer(Struct, frozen=True):
    """The holder of a lease. It is a resource whose decider takes `CaptureVolume`."""

    id: str
    name: str | None = None


class Create(Struct, frozen=True):
    """A caller's create, which is an operation."""

    volume: Volume
    operation_id: str
    traceparent: str | None = None


class Open(Struct, frozen=True):
    """From a resource that makes a volume as part of an operation of its own."""

    volume: Volume
    writer: Writer | None = None
    operation_id: str | None = None


class Lease(Struct, frozen=True):
    """From a resource that is to write on top of this version.

    A refusal reaches that resource's caller, and nothing is recorded in either stream.
    """

    writer: Writer
    version: int
    operation_id: str | None = None


class AddVersion(Struct, frozen=True):
    """From the writer, in the decision that records the layer as stored."""

    writer_id: str
    number: int
    layer: VolumeLayer
    operation_id: str | None = None
    reverts: bool = False


class Release(Struct, frozen=True):
    writer_id: str
    is_lost: bool = False
    operation_id: str | None = None


class Commit(Struct, frozen=True):
    """A caller's commit, which is an operation."""

    operation_id: str
    traceparent: str | None = None
    writer_id: str | None = None
    """If given, the commit is refused unless this is still the writer."""


class CaptureVolume(Struct, frozen=True):
    """To the writer, which sends a `FinishCommit` back whatever comes of it."""

    volume_id: str
    operation_id: str
    traceparent: str | None = None


class FinishCommit(Struct, frozen=True):
    """The outcome of a `CaptureVolume`: the bytes that it stored, or why it failed."""

    capture_id: str
    outcome: int | Failure


class Delete(Struct, frozen=True):
    """A caller's delete, which is an operation."""

    operation_id: str
    traceparent: str | None = None


class Discard(Struct, frozen=True):
    """From the writer, which takes the volume with it."""

    writer_id: str
    operation_id: str | None = None
