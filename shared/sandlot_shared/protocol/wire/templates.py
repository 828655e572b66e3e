"""Templates and their builds."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandlot_shared.protocol.wire.base import (
    DEFAULT_TAG,
    MAX_TAGS,
    MIN_DISK_MIB,
    MIN_MEMORY_MIB,
    Env,
    Name,
    PoolSize,
    Request,
    Script,
)
from sandlot_shared.protocol.wire.network import NO_NETWORK, NetworkPolicy

# The message of a build that failed for this reason. The SDK then sends the context.
NEEDS_CONTEXT = "the Dockerfile copies from its context, so it needs the upload `context`"

_SecretId = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_./-]+$(?!\n)", max_length=128)]


class BuildTemplate(Request, kw_only=True):
    """From one of `dockerfile`, `compose`, `image`, `sandbox_id` and the upload `image`."""

    dockerfile: Annotated[str, Meta(max_length=128 * 1024)] | None = None
    target: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    secrets: Annotated[dict[_SecretId, str], Meta(max_length=64)] = {}
    compose: Annotated[
        Annotated[str, Meta(min_length=1, max_length=1024)] | None,
        Meta(description="The path in the upload `context` of a Compose file, or of its folder."),
    ] = None
    image: str | None = None
    sandbox_id: Name | None = None
    upload: Literal["context", "image"] | None = None
    args: Env = {}
    entrypoint: bool = True
    start: Script | None = None
    ready: Script | None = None
    ready_timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 120
    registry_user: Annotated[str, Meta(max_length=256)] | None = None
    registry: Annotated[str, Meta(max_length=256)] | None = None
    registry_secret: Name | None = None
    use_cache: bool = True
    timeout_s: Annotated[float, Meta(gt=0, le=24 * 3600)] = 3600
    network: NetworkPolicy = NO_NETWORK
    tags: Annotated[tuple[Name, ...], Meta(max_length=MAX_TAGS)] = (DEFAULT_TAG,)
    pool_size: PoolSize | None = None
    cpus: Annotated[int, Meta(ge=1, le=32)] | None = None
    memory_mib: Annotated[int, Meta(ge=MIN_MEMORY_MIB, le=1024**2)] | None = None
    disk_mib: Annotated[int, Meta(ge=MIN_DISK_MIB, le=1024**2)] | None = None


class ChangeTemplate(Request):
    tag: Name | None = None
    pool_size: PoolSize | None = None


class TemplateVersion(Struct, kw_only=True):
    id: str
    tags: list[str] = []
    cpus: int
    memory_mib: int
    disk_mib: int
    stored_bytes: int
    created_at: datetime


class TemplateInfo(Struct):
    name: str
    pool_size: int
    versions: list[TemplateVersion]
    id: Annotated[str, Meta(description="The `target_id` of its builds.")]


class BuiltInTemplateInfo(Struct, kw_only=True):
    """The size is that of its sandboxes by default."""

    name: str
    description: str
    cpus: int
    memory_mib: int
    disk_mib: int
    min_disk_mib: int
    prepared: Annotated[bool, Meta(description="Whether a worker has it. If not, a use builds it.")]
    hidden: Annotated[bool, Meta(description="Whether the name means the tenant's own template.")]
