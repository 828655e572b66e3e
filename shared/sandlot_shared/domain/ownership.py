"""What regions tell each other of a sandbox. `docs/region-protocol.md` has the protocol.

The owner makes an `Offer` from its present state, and the region that keeps the replica answers
with a `Holding`. Both can be repeated, delayed and lost.
"""

from datetime import datetime

from msgspec import Struct

from sandlot_shared.domain.events import Failure, Original, Stamp


class Departure(Struct, frozen=True):
    """Where a sandbox has gone."""

    region: str
    ownership_epoch: int
    offered_version: int | None = None
    """For a move, the version that the other region had confirmed."""
    wake_id: str | None = None


class Claim(Struct, frozen=True):
    """A region's word that it has come to own a sandbox."""

    sandbox_id: str
    tenant_id: str
    ownership_epoch: int
    region: str

    def outranks(self, ownership_epoch: int, region: str) -> bool:
        """Epochs are equal only if regions have declared each other lost. The name then decides."""
        return (self.ownership_epoch, self.region) > (ownership_epoch, region)


class Offer(Struct, frozen=True):
    """With `original`, keep a replica. With `handover`, own it. With neither, keep nothing."""

    sandbox_id: str
    tenant_id: str
    stamp: Stamp
    original: Original | None = None
    handover: Departure | None = None


class Holding(Struct, frozen=True, kw_only=True):
    """What a region has of another's sandbox."""

    stamp: Stamp | None = None
    """Of the offer that it keeps. None if it keeps no replica."""
    layer_id: str | None = None
    """The owner's layer of which it has a whole copy."""
    saved_at: datetime | None = None
    is_current: bool = False
    """It has all that this offer describes, and keeps that until it gets a later one."""
    failure: Failure | None = None
    """Why the copy for this offer has failed. It is tried again for a later one."""


class ReplicaStatus(Struct, frozen=True):
    """What an owner knows of its sandbox's replica."""

    region: str
    layer_id: str | None = None
    saved_at: datetime | None = None
    failure: Failure | None = None
