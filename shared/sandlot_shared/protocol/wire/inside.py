"""Commands, files, metrics and ports."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from sandlot_shared.protocol.wire.base import Env, Name, Page, Request, Seconds
from sandlot_shared.protocol.wire.network import Denial

# Linux's own limit.
MAX_PATH_BYTES = 4095
MAX_ARGUMENTS = 65536
# What the record keeps of a command's line, and of each of its streams.
MAX_RECORDED_BYTES = 64 * 1024
MAX_COMMAND_IDS = 100

OutputFormat = Literal["text", "base64", "none"]
CommandSource = Literal["record", "guest"]
Argv = Annotated[list[str], Meta(min_length=1, max_length=MAX_ARGUMENTS)]
_OutputOpen = Annotated[
    bool, Meta(description="A background process still held its output; later output is dropped.")
]


class TerminalSize(Request):
    columns: Annotated[int, Meta(ge=1, le=10_000)] = 80
    rows: Annotated[int, Meta(ge=1, le=10_000)] = 24


class RunCommand(Request, kw_only=True):
    """With `pty`, and neither `shell` nor `argv`, it is the user's login shell."""

    shell: str | None = None
    argv: Argv | None = None
    cwd: Annotated[str, Meta(max_length=MAX_PATH_BYTES)] | None = None
    user: Annotated[str, Meta(max_length=255)] | None = None
    env: Env = {}
    timeout_s: Seconds | None = None
    stdin: Annotated[
        str | bool | None, Meta(description="The whole input, or true to keep it open.")
    ] = None
    pty: Annotated[TerminalSize | bool, Meta(description="All output is then stdout.")] = False
    keep_awake: Annotated[bool, Meta(description="It is activity for as long as it runs.")] = False
    session: Annotated[Name | None, Meta(description="The session to run it in.")] = None
    service: Annotated[Name | None, Meta(description="The Compose service to run it in.")] = None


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
    output_open: _OutputOpen = False
    denied: Annotated[list[Denial], Meta(description="Egress denied while this call waited.")] = []
    hint: Annotated[str | UnsetType, Meta(description="What to do about `out_of_memory`.")] = UNSET


class CommandInfo(Struct, kw_only=True):
    """The fields from `kind` on are complete only in a record."""

    id: str
    pid: Annotated[int, Meta(description="0 if it is not known, or nothing was started.")]
    user: str
    argv: Annotated[list[str], Meta(description="Cut off after about 1 KiB.")]
    pty: bool
    started_at: datetime
    outcome: str | None
    exit_code: int | None
    line: Annotated[str, Meta(description="Its script or arguments. Empty for a login shell.")] = ""
    stdout_bytes: Annotated[int, Meta(description="All that it has printed.")] = 0
    stderr_bytes: int = 0
    service: str | None = None
    kind: Annotated[str, Meta(description="`command`, `session` or `code`.")] = "command"
    session: str | None = None
    line_truncated: bool = False
    cwd: str | None = None
    changed_at: datetime | None = None
    duration_s: float | None = None
    stdout: Annotated[str | None, Meta(description="The last 64 KiB.")] = None
    stderr: str | None = None
    truncated: Annotated[bool, Meta(description="The start of a stream is missing.")] = False
    incomplete: Annotated[
        bool, Meta(description="Its end was not seen, so its last output may be missing.")
    ] = False


class CommandPage(Page[CommandInfo], omit_defaults=False):
    dropped: Annotated[
        int, Meta(description="How many older commands have expired or gone over the limit.")
    ] = 0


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


class CommandExit(Struct, omit_defaults=True):
    """The server-sent event `exit`, which ends a stream."""

    outcome: str
    exit_code: int | None
    denied: list[Denial]
    output_open: _OutputOpen = False
    truncated: Annotated[bool, Meta(description="Only its outcome is still known.")] = False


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


class LinkInfo(Struct, kw_only=True):
    id: str
    port: int
    key_id: Annotated[str, Meta(description="It made the link, which ends with it.")]
    created_at: datetime
    expires_at: datetime


class PortLink(LinkInfo, kw_only=True):
    url: Annotated[str, Meta(description="It cannot be shown again.")]
