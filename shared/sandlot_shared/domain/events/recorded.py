"""An event of any stream, with its place in the log."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import force_setattr

from sandlot_shared.domain.events.activity import Activity
from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.domain.events.batch import BatchEvent
from sandlot_shared.domain.events.config import ConfigEvent
from sandlot_shared.domain.events.operations import OperationChanged
from sandlot_shared.domain.events.regions import RegionEvent
from sandlot_shared.domain.events.sandbox import SandboxEvent
from sandlot_shared.domain.events.snapshot import SnapshotEvent
from sandlot_shared.domain.events.template import TemplateEvent
from sandlot_shared.domain.events.volume import VolumeEvent

Event = (
    SandboxEvent
    | SnapshotEvent
    | TemplateEvent
    | VolumeEvent
    | BatchEvent
    | RegionEvent
    | OperationChanged
)
"""What a decider emits."""
AnyEvent = Event | Activity | ConfigEvent
"""What the history holds."""


class OpaqueEvent(BaseEvent, frozen=True, tag="opaque"):
    """Stands in on the bus for an event that is too large, is retired, or does not decode.

    It is never stored.
    """

    stored_type: str

    @property
    def type(self) -> str:
        return self.stored_type


class Recorded(Struct, frozen=True):
    """An event with its place in the log. Activity has the version 0.

    The position is 0 when the committer publishes the event, since it is numbered later.
    """

    position: int
    stream_id: str
    version: int
    tenant_id: str
    at: datetime
    traceparent: str | None
    event: AnyEvent | OpaqueEvent
    subject: str = ""
    """The sandbox that the event concerns. Left out, it is the stream's own id."""
    actor: str | None = None
    """The id of the key whose call caused it."""

    def __post_init__(self) -> None:
        if not self.subject:
            force_setattr(self, "subject", self.stream_id)

    @property
    def id(self) -> str:
        return f"{self.stream_id}-{self.version or f'a{self.position}'}"
