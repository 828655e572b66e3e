"""Limits, and the shapes that all bodies share."""

from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

DEFAULT_TEMPLATE = "base"
DEFAULT_TAG = "latest"
DEFAULT_CPUS = 1
DEFAULT_MEMORY_MIB = 512
DEFAULT_DISK_MIB = 4096
DEFAULT_IDLE_TIMEOUT_S = 6 * 3600
DEFAULT_CHECKPOINTS_KEPT = 3
EVERY_PORT = 0
# On an answer that another region gave: that region's name, a space, and its address.
HOME_HEADER = "Sandlot-Home"
# On an answer, the region that was called. On a request, the name or the address of the region that
# is to serve it, unless it has a whole id.
REGION_HEADER = "Sandlot-Region"
# On a create: 1 if its Idempotency-Key has never been sent, and one more for each retry.
ATTEMPT_HEADER = "Sandlot-Attempt"
MAX_FORKS = 100
MAX_BATCH = 1000
MAX_TAGS = 64
MAX_ENTRIES = 256
MIN_MEMORY_MIB = 128
MIN_DISK_MIB = 1024
MAX_BODY_BYTES = 1024 * 1024
MAX_PAGE_BYTES = 4 * 1024 * 1024
MAX_WEBSOCKET_MESSAGE_BYTES = 2 * 1024 * 1024
MAX_WAIT_S = 3600
MAX_SECONDS = 365 * 24 * 3600

SandboxState = Literal["creating", "running", "paused", "suspended", "failed", "deleted"]
OperationKind = Literal[
    "create",
    "batch",
    "pause",
    "suspend",
    "wake",
    "snapshot",
    "fork",
    "rollback",
    "resize",
    "network",
    "move",
    "delete",
    "delete_snapshot",
    "copy",
    "build",
    "create_volume",
    "commit",
    "delete_volume",
]
OperationState = Literal["queued", "running", "succeeded", "failed", "canceled"]
Outcome = Literal["exited", "signaled", "timed_out", "out_of_memory", "sandbox_lost"]
Source = Literal["warm_pool", "base_snapshot", "snapshot", "boot"]
TimerAction = Literal["suspend", "delete"]
LossAction = Literal["fail", "restore"]
NetworkMode = Literal["none", "allowlist", "public"]

Name = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]*$(?!\n)", max_length=63)]
TemplateReference = Annotated[
    str, Meta(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}(:[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62})?$(?!\n)")
]
Script = Annotated[str, Meta(min_length=1, max_length=32 * 1024)]
PoolSize = Annotated[int, Meta(ge=0, le=100)]
Env = Annotated[dict[str, str], Meta(max_length=256)]
Metadata = Annotated[
    dict[Annotated[str, Meta(min_length=1, max_length=128)], Annotated[str, Meta(max_length=1024)]],
    Meta(max_length=64),
]
Ports = Annotated[list[Annotated[int, Meta(ge=EVERY_PORT, le=65535)]], Meta(max_length=64)]
HostHeader = Annotated[
    str,
    Meta(
        pattern=r"^([A-Za-z0-9._:-]|\{port\})+$(?!\n)",
        max_length=255,
        description="The Host that its servers see, by default `localhost:{port}`.",
    ),
]
Entries = Annotated[tuple[Annotated[str, Meta(max_length=300)], ...], Meta(max_length=MAX_ENTRIES)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
QueueTimeout = Annotated[float, Meta(ge=0, le=24 * 3600)]

T = TypeVar("T")


class Request(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An unknown field is refused, so that a mistyped option is never ignored."""


class Page(Struct, Generic[T], omit_defaults=True):
    items: list[T]
    next_cursor: str | None
    unreachable_regions: Annotated[list[str], Meta(description="Their items are missing.")] = []


class Problem(Struct, kw_only=True):
    """RFC 9457. In a stream that breaks off, it is the data of a last event, `error`."""

    type: str
    title: str
    status: int
    detail: str
    code: str
