"""Volumes, and how a sandbox mounts them."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from sandlot_shared.protocol.wire.base import Name, Request

# A VM has this many spare drives, since not every VMM can add one while it runs.
MAX_MOUNTS = 4
MIN_VOLUME_MIB = 16
DEFAULT_VOLUME_MIB = 4096

VolumeReference = Annotated[
    str,
    Meta(
        pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}(@[a-z0-9-]{1,64})?$(?!\n)",
        description="A volume's name or id.",
    ),
]


class CreateVolume(Request, kw_only=True):
    name: Name
    size_mib: Annotated[
        Annotated[int, Meta(ge=MIN_VOLUME_MIB, le=1024**2)] | None,
        Meta(description=f"By default {DEFAULT_VOLUME_MIB}, or the size of `from`."),
    ] = None
    source: Annotated[
        VolumeReference | None, Meta(description="Begin with this volume's newest version.")
    ] = field(default=None, name="from")


class MountVolume(Request):
    name: VolumeReference
    path: Annotated[str, Meta(min_length=1, max_length=1024, description="An absolute path.")]
    read_only: bool = False


class MountInfo(Struct, kw_only=True):
    volume_id: str
    name: str
    path: str
    read_only: bool
    version: Annotated[int, Meta(description="The one that it reads, or last committed.")]


class VolumeInfo(Struct, kw_only=True):
    id: str
    name: str
    size_mib: int
    version: Annotated[int, Meta(description="The number of commits so far.")]
    stored_bytes: Annotated[int, Meta(description="Of that version, with what it shares.")]
    writer_id: Annotated[str | None, Meta(description="Who holds the lease to write to it.")]
    writer_name: str | None
    source_id: Annotated[str | None, Meta(description="The volume that it was made from.")]
    deleted_with: Annotated[
        str | None, Meta(description="The sandbox whose own copy it is, if it is one.")
    ]
    region: str
    created_at: datetime
    committed_at: datetime | None
