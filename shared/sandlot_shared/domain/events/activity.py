"""What happens inside a VM. It is part of the history, but changes no state, and it expires."""

from typing import Literal

from sandlot_shared.domain.events.base import BaseEvent
from sandlot_shared.protocol import wire

TransferOutcome = Literal["succeeded", "failed", "interrupted"]


class CommandStarted(BaseEvent, frozen=True, tag="command.started"):
    """With the program's name, but no argument."""

    command_id: str
    program: str


class CommandExited(BaseEvent, frozen=True, tag="command.exited"):
    """A command has ended, whether or not anyone waited for it."""

    command_id: str
    outcome: wire.Outcome
    exit_code: int | None


class FileTransferred(BaseEvent, frozen=True, tag="file.transferred"):
    """An upload or a download has ended. `code` is the error's, if it failed. It has no path."""

    direction: Literal["upload", "download"]
    kind: Literal["file", "archive"]
    size_bytes: int
    outcome: TransferOutcome
    code: str | None = None


class BuildOutput(BaseEvent, frozen=True, tag="build.output"):
    """A piece of a template build's log."""

    text: str


class EgressAllowed(BaseEvent, frozen=True, tag="egress.allowed"):
    """At most once a minute for each host and port."""

    host: str
    port: int


class EgressDenied(BaseEvent, frozen=True, tag="egress.denied"):
    """At most once a second for each. `allow` is the entry that would let it through."""

    host: str
    port: int | None
    rule: str
    allow: str | None


class UsageSampled(BaseEvent, frozen=True, tag="usage.sampled"):
    """The host's CPU time that its VM has used since the last sample."""

    cpu_seconds: float


class ActivityDropped(BaseEvent, frozen=True, tag="activity.dropped"):
    """So many events were over the sandbox's limit."""

    count: int


Activity = (
    CommandStarted
    | CommandExited
    | FileTransferred
    | BuildOutput
    | EgressAllowed
    | EgressDenied
    | UsageSampled
    | ActivityDropped
)
