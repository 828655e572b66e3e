"""The messages between the scheduler and the snapshotters.

A family is a sandbox's layers and all layers that descend from them. Layers share chunks only
within a family, and only by inheriting them. So a chunk that no live layer names will never be
needed again, and can be deleted.
"""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from sandlot_shared.domain.events import Capture, Failure, ForeignLayer, Layer

Direction = Literal["store", "fetch"]

CHUNK_SECRET = "chunks"


class Transfer(Struct, frozen=True, kw_only=True, tag=True):
    """An order to store or fetch a layer.

    It is resent every few seconds until it is answered, so duplicates are normal.
    """

    direction: Direction
    sandbox_id: str
    operation_id: str
    tenant_id: str
    family: str
    layer_id: str
    parent_id: str | None = None
    """An earlier layer of the same family. A store may inherit its chunks. A fetch leaves out what
    the two share, if the layer cache has that one."""
    is_precopy: bool = False
    """If so, it is dropped when any other kind of transfer comes for the same sandbox."""
    memory: bool = True
    """If false, a fetch brings only the disk."""
    foreign: ForeignLayer | None = None
    """If set, the layer is copied from that region's object store, not from the layer cache."""
    sealed_keys: bytes = b""
    """The keys of the layer and of its parent or its source, encrypted with the worker's key."""
    may_be_clear: tuple[str, ...] = ()
    """Those of these layers that an earlier release stored, and that may not be encrypted yet."""
    timeout_s: float = 0
    database_id: str = ""
    traceparent: str | None = None


class Collect(Struct, frozen=True, kw_only=True, tag=True):
    """An order to delete the `dead` layers, except the chunks that a `live` layer's manifest names.

    A live layer without a manifest is still being stored, and its parent is listed as live too.
    Without a tenant and a family, the dead layers are public.
    """

    tenant_id: str | None
    family: str | None
    live: list[str]
    dead: list[str]
    database_id: str
    stored: list[str] = []
    """The live layers that had a manifest.

    If one of them has none now, this order is out of date.
    """


class Encrypt(Struct, frozen=True, kw_only=True, tag=True):
    """An order to encrypt the `clear` layers, and to delete the clear chunks of all `layers`.

    It is resent until it is answered.
    """

    tenant_id: str
    family: str
    layers: list[str]
    clear: list[str]
    in_use: list[str]
    """The layers that must have a manifest. The others may have been collected."""
    sealed_keys: bytes
    """The keys of the clear layers, and under `CHUNK_SECRET` the secret for their chunks."""
    database_id: str
    expires_at: datetime
    """An order that waited in a queue must not accept a clear manifest long after the record has
    stopped doing so."""


class Erase(Struct, frozen=True, tag=True):
    """An order to delete everything in an erased tenant's folder."""

    tenant_id: str
    database_id: str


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
    """What the layer added to the object store, not counting public layers."""
    whole_bytes: int = 0
    public_layers: tuple[str, ...] = ()
    """The public layers that the stored layer depends on."""
    is_encrypted: bool = False
    """False from a snapshotter of an earlier release, which can run while a fleet is upgraded."""
    traceparent: str | None = None

    def answers(self, transfer: Transfer) -> bool:
        asked = transfer.operation_id, transfer.direction, transfer.layer_id
        return (self.operation_id, self.direction, self.layer_id) == asked

    def layer(
        self, family: str, instance: str, worker_id: str, capture: Capture, at: datetime
    ) -> Layer:
        """The layer that this store has made."""
        return Layer(
            id=self.layer_id,
            family=family,
            instance=instance,
            worker_id=worker_id,
            capture=capture,
            stored_bytes=self.stored_bytes,
            whole_bytes=self.whole_bytes,
            public_layers=self.public_layers,
            stored_at=at,
        )


class Collected(Struct, frozen=True, kw_only=True, tag=True):
    dead: list[str]
    emptied: list[str]
    """The dead layers of which no chunk is left."""


class Encrypted(Struct, frozen=True, kw_only=True, tag=True):
    family: str
    encrypted: list[str]
    """The layers that no longer have a clear manifest."""
    cleaned: list[str]
    """The layers whose folders hold nothing in clear."""
    error: str | None = None


class Erased(Struct, frozen=True, tag=True):
    tenant_id: str
    error: str | None = None


SnapshotterOrder = Transfer | Collect | Encrypt | Erase
SnapshotterReport = Progress | Transferred | Collected | Encrypted | Erased
