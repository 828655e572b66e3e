"""The erasure of a tenant, as operators see it."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct


class HoldingBackup(Struct):
    id: str
    location: str
    keeps_bytes: Annotated[
        bool, Meta(description="The tenant's bytes stay in the store until this is released.")
    ]


class ErasureInfo(Struct, kw_only=True):
    id: Annotated[str, Meta(description="The tenant's.")]
    name: str
    stage: Annotated[
        str, Meta(description="`stopping`, `waiting_for_backups`, `deleting_bytes` or `done`.")
    ]
    created_at: datetime
    finished_at: datetime | None
    sandboxes: Annotated[int, Meta(description="How many are not yet deleted.")]
    operations: Annotated[int, Meta(description="How many have not yet ended.")]
    error: Annotated[str | None, Meta(description="Why the last try failed. It is tried again.")]
    backups: Annotated[list[HoldingBackup], Meta(description="Those that still hold the tenant.")]
    absent_workers: Annotated[
        list[str], Meta(description="They delete what they have of the tenant when they return.")
    ]
