"""Calls into a sandbox, as the api hands them to the worker, and what comes back."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.errors import Code
from sandlot_shared.wire import Denial, Metrics, Outcome, TerminalSize

OutputStream = Literal["stdout", "stderr"]

MAX_NOTE_BYTES = 2048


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
    """Its exit waits for the background children that still hold its output."""
    from_home: bool = False
    """As for a `FileCall`, of `cwd`."""
    note: str = ""
    """Comes back in its `CommandFacts`. At most `MAX_NOTE_BYTES`."""


class AttachCommand(Message, frozen=True):
    """Answered by `Done`, then `Output` and `Gap`s, then `Exit`.

    Without `follow`, a command that still runs ends its answer with a second `Done`.
    """

    id: str
    stdout_offset: int = 0
    stderr_offset: int = 0
    follow: bool = True


class SignalCommand(Message, frozen=True):
    """Signal the command's whole process tree, once for each `key`. Answered by `Done`."""

    id: str
    signal: int
    key: str | None = None


class SendInput(Message, frozen=True):
    """Taken once for each `key`. Answered by `Done`, when the command has room for it."""

    id: str
    key: str
    data: bytes
    is_last: bool = False


class Resize(Message, frozen=True):
    """Answered by `Done`."""

    id: str
    size: TerminalSize


class ListCommands(Message, frozen=True):
    """Answered by `Done`, `CommandFacts` and `Done`. `only` is an id, or the latest with a pid."""

    only: str | int = ""


class WatchExits(Message, frozen=True):
    """Answered by `Done`, then `CommandFacts` of each command that ends with no reader."""


class Measure(Message, frozen=True):
    """Answered by `Done`, `Usage` and `Done`. It does not count as activity."""


class Connect(Message, frozen=True):
    """Answered by `Done`. Each side then sends `Chunk`s and `Done`, and `FileEnd` ends the call."""

    port: int


class Manner(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a file call differs from what a user's own program would do."""

    from_home: bool = False
    """A relative path and `~` start at the user's home, whatever the template's folder."""
    as_root: bool = False
    """No permission is checked, and what is new is given to the user."""
    in_place: bool = False
    """A write goes into the file itself, so one that is cut off leaves a part."""
    detailed: bool = False
    """Each `Entry` has its `Details`."""


class FileCall(Message, frozen=True):
    path: bytes
    user: str | None = None
    manner: Manner = Manner()


class ReadFile(FileCall, frozen=True):
    """Answered by `Done`, then `Chunk`s, then `FileEnd`."""


class WriteFile(FileCall, frozen=True):
    """Answered by `Done`. The caller then sends `Chunk`s and `Done`, and gets `FileEnd`."""

    mode: int | None = None


class WriteTree(FileCall, frozen=True):
    """As `WriteFile`, with an `Entry` before each file's `Chunk`s."""


class RemoveFile(FileCall, frozen=True):
    """Answered by `Done`."""


# These are answered by `Done`, what they find, and `Done`.


class ReadTree(FileCall, frozen=True):
    """Finds each `Entry`, and a file's `Chunk`s after it."""


class RemoveTree(FileCall, frozen=True):
    pass


class LookAt(FileCall, frozen=True):
    pass


class ListFolder(FileCall, frozen=True):
    depth: int = 1
    skipped: int = 0
    most: int = 1000


class MakeFolder(FileCall, frozen=True):
    mode: int | None = None


class ChangeMode(FileCall, frozen=True):
    mode: int = 0


class Move(FileCall, frozen=True):
    to: bytes = b""


class WatchFolder(FileCall, frozen=True):
    recursive: bool = False


class KeepWatch(FileCall, frozen=True):
    """Gathers changes in the guest, for `TakeChanges`."""

    recursive: bool = False
    id: str = ""


class TakeChanges(Message, frozen=True):
    """Finds each `Change` since the last such call."""

    id: str
    is_last: bool = False


class UploadForBuild(Message, frozen=True):
    """As `WriteFile`, but to the worker, while it creates the sandbox."""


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


class Chunk(Message, frozen=True):
    data: bytes


class FileEnd(Message, frozen=True):
    path: str
    size_bytes: int


class Details(Struct, frozen=True):
    """`real_path` and `real_mode` are where a symlink leads, and are empty if that is nowhere."""

    owner: str
    group: str
    real_path: bytes
    real_mode: int


class Entry(Message, frozen=True):
    """`mode` has the type's bits. A regular file with a `target` is a hard link."""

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


class CommandFacts(Message, frozen=True):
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


class Usage(Message, frozen=True):
    metrics: Metrics


class Done(Message, frozen=True):
    pass


class Moved(Message, frozen=True):
    """Takes the place of any answer: the VM is out of reach, as after a suspend. Look again."""


class Refused(Message, frozen=True):
    """Takes the place of any answer, and ends the call."""

    code: Code
    message: str


_CommandCall = (
    StartCommand | AttachCommand | SignalCommand | SendInput | Resize | ListCommands | WatchExits
)
_FolderCall = ReadTree | WriteTree | RemoveTree | ListFolder | MakeFolder
_WatchCall = WatchFolder | KeepWatch | TakeChanges
_FileCall = ReadFile | WriteFile | RemoveFile | LookAt | ChangeMode | Move
Call = _CommandCall | _FolderCall | _FileCall | _WatchCall | Measure | Connect | UploadForBuild
Answer = Output | Gap | Exit | Chunk | FileEnd | Done | Entry | Change | CommandFacts | Usage
# A call after which the caller goes on sending.
Uploading = WriteFile | WriteTree | Connect | UploadForBuild


def remainder(call: StartCommand | AttachCommand, answer: Answer) -> AttachCommand:
    """The call that goes on after this answer."""
    rest = call if isinstance(call, AttachCommand) else AttachCommand(call.id)
    if isinstance(answer, Output | Gap):
        size = len(answer.data) if isinstance(answer, Output) else answer.size_bytes
        return replace(rest, **{f"{answer.stream}_offset": answer.offset + size})
    return rest
