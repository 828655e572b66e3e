"""What a command, a cell or a fork gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from sandlot_shared.protocol.wire import CellError, CellResult, Denial

StreamName = Literal["stdout", "stderr"]


@dataclass(frozen=True)
class Output:
    """A piece of a command's output.

    `data` is exact. `text` holds whole characters only: one that is split arrives with the piece
    that completes it. A piece with `lost_bytes` marks output that was gone before it was read.
    """

    stream: StreamName
    data: bytes
    text: str
    lost_bytes: int = 0


@dataclass(frozen=True)
class CommandResult:
    """`exit_code` is None if the sandbox was lost, and 128 plus the number after a signal."""

    id: str
    outcome: str
    exit_code: int | None
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    denied: list[Denial] = field(default_factory=list)
    """What the network policy denied to the sandbox while the command was waited for."""
    output_open: bool = False
    """A background process still held the output at the end. What it wrote later is dropped."""

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        return self.outcome == "exited" and self.exit_code == 0


@dataclass(frozen=True)
class CodeResult(CommandResult):
    """What a cell gave. `error` is None only if it ran to its end."""

    results: list[CellResult] = field(default_factory=list)
    error: CellError | None = None
    execution_count: int | None = None

    @property
    def text(self) -> str | None:
        """The value of the cell's last expression, as text."""
        return next((each.text for each in self.results if each.is_main), None)


@dataclass(frozen=True)
class ChildFailure:
    """A sandbox of a fork or a batch that did not start. It stays, failed, until it is deleted."""

    sandbox_id: str
    code: str
    message: str
    fault: str
