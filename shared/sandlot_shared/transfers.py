"""What the scheduler and the snapshotters tell each other.

A family is a sandbox's layers and all that descend from them. Only a family's layers share chunks,
and only by inheriting them, so a chunk that no live layer names can never be wanted again.
"""

from typing import Literal

from msgspec import Struct

from sandlot_shared.events import Failure, ForeignLayer

Direction = Literal["store", "fetch"]


class Transfer(Struct, frozen=True, kw_only=True, tag=True):
    """Sent again every few seconds until it is answered, so repeats are the rule."""

    direction: Direction
    sandbox_id: str
    operation_id: str
    tenant_id: str
    family: str
    layer_id: str
    memory: bool = True
    """A fetch without it brings the disk alone."""
    foreign: ForeignLayer | None = None
    """A store with it takes the bytes from that region's store, and not from the shelf."""
    timeout_s: float = 0
    database_id: str = ""
    traceparent: str | None = None


class Collect(Struct, frozen=True, kw_only=True, tag=True):
    """Delete what the `dead` layers wrote, but for the chunks that a `live` one's manifest names.

    A live layer without a manifest is still being stored, and its parent is listed as live too.
    Without a tenant and a family, the dead layers are public.
    """

    tenant_id: str | None
    family: str | None
    live: list[str]
    dead: list[str]
    database_id: str
    stored: list[str] = []
    """Those of the live that had a manifest. If one has none now, this order is out of date."""


class Progress(Struct, frozen=True, kw_only=True, tag=True):
    operation_id: str
    direction: Direction
    done_bytes: int
    total_bytes: int


class Transferred(Struct, frozen=True, kw_only=True, tag=True):
    direction: Direction
    sandbox_id: str
    operation_id: str
    layer_id: str
    failure: Failure | None = None
    stored_bytes: int = 0
    """What the layer added to the object store, public layers aside."""
    whole_bytes: int = 0
    public_layers: tuple[str, ...] = ()
    """All that a stored layer rests on."""
    traceparent: str | None = None


class Collected(Struct, frozen=True, kw_only=True, tag=True):
    dead: list[str]
    emptied: list[str]
    """Those of the dead of which nothing is left."""


SnapshotterOrder = Transfer | Collect
SnapshotterReport = Progress | Transferred | Collected
