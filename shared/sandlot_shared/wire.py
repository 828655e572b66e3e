"""The bodies of the HTTP API. The SDK imports this module, so it needs msgspec alone.

Answers hold whatever may gain a value as a plain string: an old client must read a newer server.
"""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType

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
MAX_FORKS = 100
MAX_TAGS = 64
MIN_MEMORY_MIB = 128
MIN_DISK_MIB = 1024
MAX_BODY_BYTES = 1024 * 1024
MAX_WEBSOCKET_MESSAGE_BYTES = 2 * 1024 * 1024
MAX_WAIT_S = 3600
MAX_SECONDS = 365 * 24 * 3600

SandboxState = Literal["creating", "running", "paused", "suspended", "failed", "deleted"]
OperationKind = Literal[
    "create",
    "pause",
    "suspend",
    "wake",
    "snapshot",
    "fork",
    "rollback",
    "network",
    "delete",
    "delete_snapshot",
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
Entries = Annotated[tuple[Annotated[str, Meta(max_length=300)], ...], Meta(max_length=256)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
QueueTimeout = Annotated[float, Meta(ge=0, le=24 * 3600)]

T = TypeVar("T")


class Request(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An unknown field is refused, so that a mistyped option is never ignored."""


class Injection(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """Sets a header on each HTTPS request to `host`: to `prefix` and the secret, or with
    `basic_user` to the Basic form, with the secret as the password.
    """

    host: Annotated[str, Meta(max_length=300)]
    secret: Name
    header: Annotated[str, Meta(max_length=128)] = "Authorization"
    basic_user: Annotated[str, Meta(max_length=128)] | None = None
    prefix: Annotated[str, Meta(max_length=128)] = ""


class NetworkPolicy(Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """Without `mode` it is `allowlist` if anything is allowed, and otherwise `none`."""

    mode: NetworkMode | None = None
    allow: Entries = ()
    deny: Entries = ()
    passthrough: Annotated[Entries, Meta(description="Allowed, with TLS left unopened.")] = ()
    inject: Annotated[tuple[Injection, ...], Meta(max_length=32)] = ()
    allow_wins: Annotated[bool, Meta(description="An allow entry then beats a deny.")] = False


NO_NETWORK = NetworkPolicy("none")


class Denial(Struct, frozen=True):
    """`port` is null for a DNS query. `allow` is the entry that would let it through, if any."""

    host: str
    port: int | None
    rule: str
    allow: str | None = None


class HostList(Struct):
    name: str
    entries: list[str]


class PutSecret(Request):
    value: Annotated[str, Meta(max_length=8192)]
    metadata: Annotated[Metadata | None, Meta(description="Left out, it stays.")] = None


class SecretInfo(Struct, kw_only=True):
    name: str
    version: int
    created_at: datetime
    updated_at: datetime
    metadata: dict[str, str] = {}


class UpdateSandbox(Request, kw_only=True):
    """A field that is left out stays as it is. Null turns a timer off."""

    metadata: Annotated[Metadata | None, Meta(description="Replaces all metadata.")] = None
    public_ports: Annotated[Ports | None, Meta(description="Open to anyone; 0 means all.")] = None
    idle_timeout_s: Seconds | UnsetType | None = UNSET
    on_idle: TimerAction | UnsetType = UNSET
    timeout_s: Seconds | UnsetType | None = UNSET
    on_timeout: TimerAction | UnsetType = UNSET
    auto_wake: bool | UnsetType = UNSET
    checkpoint_every_s: Annotated[float, Meta(ge=1, le=MAX_SECONDS)] | UnsetType | None = UNSET
    checkpoints_kept: Annotated[int, Meta(ge=1, le=20)] | UnsetType = UNSET


class CreateSandbox(UpdateSandbox, kw_only=True):
    """With `snapshot_id`, the template and the size are the snapshot's."""

    template: TemplateReference = DEFAULT_TEMPLATE
    image: Annotated[str | None, Meta(description="An OCI image, in place of a template.")] = None
    snapshot_id: Name | None = None
    memory: Annotated[bool, Meta(description="False boots from the snapshot's disk alone.")] = True
    name: Name | None = None
    cpus: Annotated[int, Meta(ge=1, le=32)] | None = None
    memory_mib: Annotated[int, Meta(ge=MIN_MEMORY_MIB, le=1024**2)] | None = None
    disk_mib: Annotated[int, Meta(ge=MIN_DISK_MIB, le=1024**2)] | None = None
    env: Env = {}
    queue_timeout_s: QueueTimeout = 60
    network: NetworkPolicy = NO_NETWORK
    port_host: HostHeader | None = None
    on_worker_lost: LossAction = "fail"
    region: Name | None = None


class ForkSandbox(UpdateSandbox, kw_only=True):
    """Children inherit all but the name. `env` adds to the parent's."""

    count: Annotated[int, Meta(ge=1, le=MAX_FORKS)] = 1
    env: Env = {}
    queue_timeout_s: QueueTimeout | None = None
    network: NetworkPolicy | None = None


class WakeSandbox(Request):
    memory: Annotated[bool, Meta(description="False boots from the disk alone.")] = True


class RollBack(Request):
    snapshot_id: Name
    memory: Annotated[bool, Meta(description="False boots from the snapshot's disk alone.")] = True


class TakeSnapshot(Request, kw_only=True):
    name: Name | None = None
    ttl_s: Seconds | None = None


class CopySnapshot(Request):
    region: Name
    name: Name | None = None


class SandboxInfo(Struct, kw_only=True):
    id: str
    name: str | None
    state: str
    cause: str | None
    fault: str | None
    message: str | None
    template: str
    cpus: int
    memory_mib: int
    disk_mib: int
    env_names: list[str]
    metadata: dict[str, str]
    network: dict[str, Any]
    region: str
    created_at: datetime
    public_ports: list[int] = []
    port_host: str | None = None
    on_worker_lost: str = "fail"
    newest_snapshot_id: Annotated[str | None, Meta(description="After `worker_lost`.")] = None
    snapshot_id: str | None = None
    parent_id: str | None = None
    idle_timeout_s: float | None = None
    on_idle: str = "suspend"
    timeout_s: float | None = None
    on_timeout: str = "delete"
    timeout_at: datetime | None = None
    auto_wake: bool = True
    checkpoint_every_s: float | None = None
    checkpoints_kept: int = DEFAULT_CHECKPOINTS_KEPT


class SnapshotInfo(Struct, kw_only=True):
    id: str
    name: str | None
    kind: Annotated[str, Meta(description="`manual`, `checkpoint` or `template`.")]
    sandbox_id: str
    template: str
    cpus: int
    memory_mib: int
    disk_mib: int
    stored_bytes: int
    created_at: datetime
    expires_at: datetime | None


class BuildTemplate(Request, kw_only=True):
    """From one of `dockerfile`, `image`, `sandbox_id` and the upload `image`."""

    dockerfile: Annotated[str, Meta(max_length=128 * 1024)] | None = None
    image: str | None = None
    sandbox_id: Name | None = None
    upload: Literal["context", "image"] | None = None
    args: Env = {}
    start: Script | None = None
    ready: Script | None = None
    ready_timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 120
    registry_user: Annotated[str, Meta(max_length=256)] | None = None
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


class TransferProgress(Struct, frozen=True):
    direction: Annotated[str, Meta(description="`store` or `fetch`; in the SDK also a copy's.")]
    done_bytes: int
    total_bytes: int


class OperationError(Struct, frozen=True):
    code: str
    message: str
    fault: str


class Operation(Struct, kw_only=True):
    id: str
    kind: str
    state: OperationState
    sandbox_id: str
    result: dict[str, Any] | None = None
    error: OperationError | None = None
    created_at: datetime
    finished_at: datetime | None = None
    progress: TransferProgress | None = None


class Page(Struct, Generic[T], omit_defaults=True):
    items: list[T]
    next_cursor: str | None
    unreachable_regions: Annotated[list[str], Meta(description="Their items are missing.")] = []


class RegionInfo(Struct):
    """Also the server-sent event `region`, when one stops or resumes answering."""

    name: str
    url: str | None
    reachable: bool


class TerminalSize(Request):
    columns: Annotated[int, Meta(ge=1, le=10_000)] = 80
    rows: Annotated[int, Meta(ge=1, le=10_000)] = 24


class RunCommand(Request, kw_only=True):
    """With `pty`, and neither `shell` nor `argv`, it is the user's login shell."""

    shell: str | None = None
    argv: Annotated[list[str], Meta(min_length=1)] | None = None
    cwd: str | None = None
    user: str | None = None
    env: Env = {}
    timeout_s: Seconds | None = None
    stdin: Annotated[
        str | bool | None, Meta(description="The whole input, or true to keep it open.")
    ] = None
    pty: Annotated[TerminalSize | bool, Meta(description="All output is then stdout.")] = False
    keep_awake: Annotated[bool, Meta(description="It is activity for as long as it runs.")] = False


class SignalCommand(Request):
    signal: Annotated[int, Meta(ge=1, le=64)] = 9


class Command(Struct, kw_only=True):
    """`outcome` is null while it runs. After a signal, `exit_code` is 128 plus its number."""

    id: str
    outcome: str | None = None
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    denied: Annotated[list[Denial], Meta(description="Egress denied while this call waited.")] = []


class CommandInfo(Struct, kw_only=True):
    id: str
    pid: int
    user: str
    argv: Annotated[list[str], Meta(description="Cut off after about 1 KiB.")]
    pty: bool
    started_at: datetime
    outcome: str | None
    exit_code: int | None


class CommandStarted(Struct):
    """The server-sent event `started`, which opens a stream."""

    id: str


class CommandOutput(Struct):
    """The server-sent events `stdout` and `stderr`. JSON holds `data` as base64."""

    offset: int
    data: bytes


class CommandGap(Struct):
    """The server-sent event `gap`: output that left the guest's buffer before it was read."""

    stream: Literal["stdout", "stderr"]
    offset: int
    size_bytes: int


class CommandExit(Struct):
    """The server-sent event `exit`, which ends a stream."""

    outcome: str
    exit_code: int | None
    denied: list[Denial] = []


class FileWritten(Struct):
    path: str
    size_bytes: int


class FileInfo(Struct, kw_only=True):
    name: str
    path: str
    raw_path: Annotated[str | None, Meta(description="Percent-encoded, if it is not UTF-8.")] = None
    type: Annotated[str, Meta(description="`file`, `folder`, `symlink` or `other`.")]
    size_bytes: int
    mode: int
    uid: int
    gid: int
    modified_at: datetime
    target: str | None = None


class FileChange(Struct):
    """The server-sent event `change`. Its path starts at the folder that is watched."""

    kind: str
    path: str
    raw_path: str | None = None


class Metrics(Struct, kw_only=True):
    """As the guest reports them. `cpu_percent` is of all its CPUs, over a quarter of a second."""

    cpu_percent: float
    cpu_seconds: float
    memory_used_bytes: int
    memory_cached_bytes: int
    memory_total_bytes: int
    disk_used_bytes: int
    disk_total_bytes: int


class PortInfo(Struct, kw_only=True):
    port: int
    public: bool
    url: str


class MakeLink(Request):
    ttl_s: Annotated[float, Meta(gt=0, le=30 * 24 * 3600)] = 3600


class PortLink(Struct):
    url: str
    expires_at: datetime


class WorkerInfo(Struct, kw_only=True):
    id: str
    vmm: str
    vmm_version: str
    accelerator: str
    architecture: str
    cpu: str
    choice_reason: Annotated[str, Meta(description="Why it runs this VMM.")]
    pool_ready: int
    pool_target: int


class CloudEvent(Struct, kw_only=True):
    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str
    type: str
    subject: str
    time: datetime
    datacontenttype: str = "application/json"
    dataschema: str
    data: dict[str, Any]
    cursor: str
    operationid: str | None = None


class Problem(Struct, kw_only=True):
    """RFC 9457. In a stream that breaks off, it is the data of a last event, `error`."""

    type: str
    title: str
    status: int
    detail: str
    code: str
