"""The calls into a sandbox that the api sends to a worker, and the worker's answers.

Tags and field names are the link's wire format, which an api and a worker of different releases
must agree on.
"""

import posixpath
import re
import shlex
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from sandlot_shared.domain.errors import Code
from sandlot_shared.protocol.wire import Denial, Metrics, Outcome, SessionInfo, TerminalSize

OutputStream = Literal["stdout", "stderr"]
SessionKind = Literal["session", "context"]

MAX_NOTE_BYTES = 2048
_PLAIN_PROGRAM = re.compile(r"[\w./+-]{1,200}(?=[\s;]|$)", re.ASCII)


class Message(Struct, tag=True, frozen=True):
    pass


class StartCommand(Message, frozen=True):
    """Start a command, unless one with this id is known. Answered by `Done`.

    With `attach`, the answer goes on as for `AttachCommand` from the first byte. An empty
    program stands for the user's login shell.
    """

    id: str
    fingerprint: str
    shell: str | None = None
    argv: list[str] | None = None
    cwd: str | None = None
    user: str | None = None
    env: dict[str, str] = {}
    timeout_s: float | None = None
    stdin: bytes | None = None
    attach: bool = False
    keep_awake: bool = False
    open_input: bool = False
    terminal: TerminalSize | None = None
    until_output_ends: bool = False
    """Whether the exit is delayed until background children have closed the command's output."""
    from_home: bool = False
    """Whether a relative `cwd` starts at the user's home, as in `FileOptions`."""
    note: str = ""
    """Opaque text that comes back in the `CommandStatus`. At most `MAX_NOTE_BYTES`."""
    instance: str | None = None
    """The only VM in which the command may start.

    Another VM might not know that it has already run.
    """
    describe: bool = False
    """As in `AttachCommand`."""
    session: str | None = None
    """The session or the interpreter's context that runs it."""
    is_cell: bool = False
    """`shell` then holds code for the interpreter."""
    service: str | None = None
    """The Compose service in whose container it runs."""


class AttachCommand(Message, frozen=True):
    """Answered by `Done`, then `Output` and `Gap`s, then `Exit`.

    Without `follow`, a command that still runs ends its answer with a second `Done`.
    """

    id: str
    stdout_offset: int = 0
    stderr_offset: int = 0
    follow: bool = True
    describe: bool = False
    """Whether a `CommandStatus` with `cwd` comes before the output. An older agent sends none."""


class SignalCommand(Message, frozen=True):
    """Signal the command's whole process tree, once for each `key`. Answered by `Done`."""

    id: str
    signal: int
    key: str | None = None


class SendInput(Message, frozen=True):
    """Writes to the command's input, once for each `key`.

    Answered by `Done`, when the command has room for the data.
    """

    id: str
    key: str
    data: bytes
    is_last: bool = False


class Resize(Message, frozen=True):
    """Resizes the command's terminal. Answered by `Done`."""

    id: str
    size: TerminalSize


class ListCommands(Message, frozen=True):
    """Answered by `Done`, a `CommandStatus` for each command, and `Done`.

    `only` selects one command: by its id, or the latest with that pid.
    """

    only: str | int = ""


class OpenSession(Message, frozen=True):
    """Opens a session or a context, unless its id is known. Answered as `ListSessions`."""

    kind: SessionKind
    id: str
    fingerprint: str
    name: str | None = None
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] = {}


class ListSessions(Message, frozen=True):
    """Answered by `Done`, a `SessionStatus` for each, and `Done`. `only` is an id or a name."""

    kind: SessionKind
    only: str = ""


class CloseSession(Message, frozen=True):
    """Answered by `Done`."""

    kind: SessionKind
    reference: str


class RestartContext(Message, frozen=True):
    """Replaces a context's kernel, once for each `key`. Answered by `Done`."""

    reference: str
    key: str | None = None


class ReadCellReport(Message, frozen=True):
    """Answered as `ReadFile`, with the JSON of a cell's results."""

    id: str


class WatchExits(Message, frozen=True):
    """Answered by `Done`, then a `CommandStatus` for each command that ends with no reader."""


class ReadReports(Message, frozen=True):
    """Answered by `Done`, a `Chunk` for each encrypted report on these commands, and `Done`.

    The worker answers it also without a VM. It does not count as activity.
    """

    ids: list[str]


class GetMetrics(Message, tag="Measure", frozen=True):
    """Answered by `Done`, `Usage` and `Done`. It does not count as activity."""


class Connect(Message, frozen=True):
    """Opens a TCP connection to a port. Answered by `Done`.

    Each side then sends `Chunk`s and `Done`, and `FileEnd` ends the call.
    """

    port: int


class FileOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a file call differs from what a user's own program would do."""

    from_home: bool = False
    """A relative path starts at the user's home, and not at the template's working folder."""
    as_root: bool = False
    """No permission is checked, and new files belong to the user."""
    in_place: bool = False
    """A write goes straight into the file, so watchers of the folder see no temporary name."""
    detailed: bool = False
    """Each `Entry` has its `Details`."""
    with_metadata: bool = False
    """A write replaces the file's metadata, and `Details` have it."""
    service: str | None = None
    """The Compose service in whose container the path is."""
    drive: int | None = None
    """The drive whose volume stands for `/`. No path and no symlink leads out of it."""


class FileCall(Message, frozen=True):
    path: bytes
    user: str | None = None
    options: FileOptions = field(default=FileOptions(), name="manner")


class ReadFile(FileCall, frozen=True):
    """Answered by `Done`, then `Chunk`s, then `FileEnd`."""


class WriteFile(FileCall, frozen=True):
    """Answered by `Done`. The caller then sends `Chunk`s and `Done`, and gets `FileEnd`."""

    mode: int | None = None
    metadata: dict[str, str] = {}


class WriteTree(FileCall, frozen=True):
    """As `WriteFile`, with an `Entry` before each file's `Chunk`s."""


class RemoveFile(FileCall, frozen=True):
    """Answered by `Done`."""


# The calls below are answered by `Done`, their results, and `Done`.


class ReadTree(FileCall, frozen=True):
    """The results are an `Entry` for each member of the tree, and a file's `Chunk`s after it."""


class RemoveTree(FileCall, frozen=True):
    pass


class StatFile(FileCall, tag="LookAt", frozen=True):
    pass


class ListFolder(FileCall, frozen=True):
    depth: int = 1
    skipped: int = 0
    most: int = 1000


class MakeFolder(FileCall, frozen=True):
    mode: int | None = None


class ChangeMode(FileCall, frozen=True):
    mode: int = 0


class ChangeOwner(FileCall, frozen=True):
    uid: int | None = None
    gid: int | None = None


class Move(FileCall, frozen=True):
    to: bytes = b""


class WatchFolder(FileCall, frozen=True):
    recursive: bool = False


class KeepWatch(FileCall, frozen=True):
    """Starts a watch that collects changes in the guest, until `TakeChanges` reads them."""

    recursive: bool = False
    id: str = ""


class TakeChanges(Message, frozen=True):
    """The results are the watch's `Change`s since the last such call."""

    id: str
    is_last: bool = False


class UploadForBuild(Message, frozen=True):
    """As `WriteFile`, but the bytes go to the worker, for a build that waits for them."""


class Output(Message, frozen=True):
    stream: OutputStream
    offset: int
    data: bytes


class Gap(Message, frozen=True):
    stream: OutputStream
    offset: int
    size_bytes: int


class Exit(Message, frozen=True):
    outcome: Outcome
    exit_code: int | None
    denied: list[Denial] = []
    output_open: bool = False
    """A background process still held the output open. What it writes from now on is dropped."""
    truncated: bool = False
    """The exit comes from the database, because the guest no longer has the command's output."""


class Chunk(Message, frozen=True):
    data: bytes


class FileEnd(Message, frozen=True):
    path: str
    size_bytes: int


class Details(Struct, frozen=True):
    """`real_path` and `real_mode` describe a symlink's target, and are empty if it dangles."""

    owner: str
    group: str
    real_path: bytes
    real_mode: int
    metadata: dict[str, str] = {}


class Entry(Message, frozen=True):
    """A file, folder or link.

    `mode` includes the file type bits. A regular file with a `target` is a hard link.
    """

    name: bytes
    mode: int
    size_bytes: int
    modified_s: float
    target: bytes = b""
    uid: int = 0
    gid: int = 0
    details: Details | None = None


class Change(Message, frozen=True):
    kind: str
    name: bytes


class CommandStatus(Message, tag="CommandFacts", frozen=True):
    id: str
    pid: int
    user: str
    argv: list[str]
    pty: bool
    started_ns: int
    end: Exit | None
    note: str = ""
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    cwd: str | None = None
    service: str | None = None

    @property
    def line(self) -> str:
        """The script of a shell command, or else the quoted arguments. Empty for a login shell."""
        if self.argv[1:3] == ["-c", "--"] and len(self.argv) == 4:
            return self.argv[3]
        return shlex.join(self.argv) if any(self.argv) else ""

    @property
    def is_queued(self) -> bool:
        """It waits its turn in a session, so its pid and its folder are not known yet."""
        return not (self.pid or self.end)

    def size_of(self, stream: OutputStream) -> int:
        return self.stdout_bytes if stream == "stdout" else self.stderr_bytes


class SessionStatus(Message, frozen=True):
    info: SessionInfo


class Usage(Message, frozen=True):
    metrics: Metrics


class Done(Message, frozen=True):
    pass


class Moved(Message, frozen=True):
    """Sent in place of any answer when the VM is out of reach, as after a suspend.

    The api must look the sandbox up again.
    """

    in_doubt: bool = True
    """Whether the call may have reached the guest."""


class Refused(Message, frozen=True):
    """An error. It is sent in place of any answer, and ends the call."""

    code: Code
    message: str


_CommandCall = (
    StartCommand | AttachCommand | SignalCommand | SendInput | Resize | ListCommands | WatchExits
)
SessionCall = OpenSession | ListSessions | CloseSession | RestartContext | ReadCellReport
_FolderCall = ReadTree | WriteTree | RemoveTree | ListFolder | MakeFolder
_WatchCall = WatchFolder | KeepWatch | TakeChanges
_FileCall = ReadFile | WriteFile | RemoveFile | StatFile | ChangeMode | ChangeOwner | Move
_WorkerCall = UploadForBuild | ReadReports
_GuestCall = _CommandCall | SessionCall | _FolderCall | _FileCall | _WatchCall
Call = _GuestCall | GetMetrics | Connect | _WorkerCall
_Status = CommandStatus | SessionStatus | Usage
Answer = Output | Gap | Exit | Chunk | FileEnd | Done | Entry | Change | _Status
# Calls after which the caller goes on sending.
Uploading = WriteFile | WriteTree | Connect | UploadForBuild
# Calls whose last answer promises that the change is on the disk.
Changing = (
    WriteFile | WriteTree | RemoveFile | RemoveTree | MakeFolder | ChangeMode | ChangeOwner | Move
)


def program_of(start: StartCommand) -> str:
    """The command's program name, for events.

    Nothing more is returned, because a script may begin with `TOKEN=secret`.
    """
    if start.is_cell:
        return "python"
    first = _PLAIN_PROGRAM.match(start.argv[0] if start.argv else (start.shell or "").lstrip())
    return posixpath.basename(first[0]) if first else "shell"


def remainder(call: StartCommand | AttachCommand, answer: Answer) -> AttachCommand:
    """The call that resumes the command's output after this answer."""
    rest = call if isinstance(call, AttachCommand) else AttachCommand(call.id)
    if isinstance(answer, Output | Gap):
        size = len(answer.data) if isinstance(answer, Output) else answer.size_bytes
        return replace(rest, **{f"{answer.stream}_offset": answer.offset + size})
    return rest
