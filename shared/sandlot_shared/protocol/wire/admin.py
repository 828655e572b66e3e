"""The operators' API."""

from datetime import datetime
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from sandlot_shared.protocol.wire.base import Name, Request

_Amount = Annotated[int, Meta(ge=0, lt=10**12)]
_Rate = Annotated[float, Meta(gt=0, lt=10**9)]


class TenantInfo(Struct):
    id: str
    name: str
    created_at: datetime


class Defaults(Struct, forbid_unknown_fields=True, frozen=True):
    """What a tenant's creates get for the fields that they leave out."""

    record: bool = False


class PutConfinement(Request):
    regions: Annotated[
        Annotated[list[Name], Meta(min_length=1, max_length=64)] | None,
        Meta(description="The only regions that the tenant may use. Null for all."),
    ]


class Confinement(Struct):
    regions: Annotated[list[str] | None, Meta(description="Null if the tenant may use all.")]
    unreachable_regions: Annotated[
        list[str], Meta(description="They have not confirmed it, and follow when they answer.")
    ] = []


class QuotaInfo(Struct, kw_only=True):
    """A tenant's limits in this region. One that is null does not apply."""

    sandboxes: int | None
    memory_mib: int | None
    disk_mib: int | None
    volume_mib: int | None
    requests_per_s: float | None


class ChangeQuota(Request, kw_only=True):
    """A limit that is left out stays as it is, and null lifts it."""

    sandboxes: _Amount | UnsetType | None = UNSET
    memory_mib: _Amount | UnsetType | None = UNSET
    disk_mib: _Amount | UnsetType | None = UNSET
    volume_mib: _Amount | UnsetType | None = UNSET
    requests_per_s: _Rate | UnsetType | None = UNSET


class PutHostList(Request):
    entries: Annotated[
        list[Annotated[str, Meta(max_length=300)]], Meta(min_length=1, max_length=65_536)
    ]


class SandboxPlacement(Struct, kw_only=True):
    """Where a sandbox is."""

    id: str
    tenant_id: str
    state: str
    worker_id: str | None
    is_moving: Annotated[bool, Meta(description="It is starting again after a drain or a loss.")]
    is_waiting: Annotated[bool, Meta(description="It waits for a worker with room.")]
    failure: str | None


class PeerRegion(Struct, kw_only=True):
    name: str
    reachable: bool
    lost: bool
    replicas: Annotated[int, Meta(description="How many of its sandboxes have a copy here.")]


class DeclareLost(Request):
    force: Annotated[bool, Meta(description="Even if its address still answers.")] = False


class Takeover(Struct, kw_only=True):
    replicas: Annotated[int, Meta(description="How many have become sandboxes of this region.")]


class BuildPlacement(Struct, kw_only=True):
    id: Annotated[str, Meta(description="The id of the build's operation.")]
    tenant_id: str
    template: str
    created_at: datetime


class CreateOperatorKey(Request):
    label: Annotated[str, Meta(max_length=128)] = ""


class OperatorKeyInfo(Struct, kw_only=True):
    id: str
    label: str
    created_at: datetime
    created_by: Annotated[str | None, Meta(description="The id of an operator's key, or null.")]
    last_used_at: Annotated[datetime | None, Meta(description="To within about a minute.")]
    revoked_at: datetime | None


class NewOperatorKey(OperatorKeyInfo, kw_only=True):
    key: Annotated[str, Meta(description="It cannot be shown again.")]

    def __repr__(self) -> str:
        return f"NewOperatorKey(id={self.id!r}, label={self.label!r})"
