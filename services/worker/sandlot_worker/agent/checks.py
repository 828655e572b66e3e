"""Which answers may follow each call, in what order and how many. No I/O."""

import stat
from typing import Protocol

from sandlot_guest import protocol
from sandlot_shared import calls
from sandlot_worker.agent.answers import garbage, unexpected

_MAX_OFFSET = 2**63 - 1
# An agent sends waiting output in large frames, so an answer that does not follow has few.
_MAX_BUFFERED_FRAMES = 1024
_MAX_COMMANDS = 2048


class Check(Protocol):
    def is_last(self, answer: calls.Answer) -> bool:
        """Raises the refusal for an answer that is out of place."""


def check_for(call: calls.Call) -> Check | None:
    """Of what follows the first `Done`. None for a call that this ends."""
    match call:
        case calls.StartCommand(attach=True):
            return OutputCheck(0, 0, follow=True)
        case calls.AttachCommand():
            return OutputCheck(call.stdout_offset, call.stderr_offset, call.follow)
        case calls.ReadFile():
            return DownloadCheck()
        case calls.ReadTree():
            return TreeCheck()
        case calls.Connect():
            return TunnelCheck()
        case calls.ListFolder():
            return ListCheck(calls.Entry, 0, call.most)
        case calls.LookAt() | calls.MakeFolder() | calls.ChangeMode() | calls.Move():
            return ListCheck(calls.Entry, 1, 1)
        case calls.RemoveTree() | calls.KeepWatch():
            return ListCheck(calls.Entry, 0, 0)
        case calls.Measure():
            return ListCheck(calls.Usage, 1, 1)
        case calls.ListCommands():
            return ListCheck(calls.CommandFacts, 0, _MAX_COMMANDS)
        case calls.WatchExits():
            return ListCheck(calls.CommandFacts, 0, None)
        case calls.TakeChanges():
            return ListCheck(calls.Change, 0, protocol.MAX_KEPT_CHANGES)
        case calls.WatchFolder():
            return ListCheck(calls.Change, 0, None)
    return None


class ListCheck:
    def __init__(self, kind: type, least: int, most: int | None) -> None:
        self._kind, self._least, self._most = kind, least, most
        self._count = 0

    def is_last(self, answer: calls.Answer) -> bool:
        if isinstance(answer, calls.Done) and self._count >= self._least:
            return True
        if not isinstance(answer, self._kind) or self._count == self._most:
            raise unexpected(answer)
        self._count += 1
        return False


class TreeCheck:
    """A file's bytes must be as many as its entry says, or they would pass for further entries."""

    def __init__(self) -> None:
        self._left = 0

    def is_last(self, answer: calls.Answer) -> bool:
        if isinstance(answer, calls.Chunk) and len(answer.data) <= self._left:
            self._left -= len(answer.data)
        elif isinstance(answer, calls.Entry) and not self._left:
            if {b"", b".", b".."} & set(answer.name.split(b"/")):
                raise garbage("a name that leads out of the folder")
            is_file = not (stat.S_ISDIR(answer.mode) or stat.S_ISLNK(answer.mode))
            if is_file and answer.target:
                raise garbage("a hard link")
            self._left = answer.size_bytes * is_file
        elif self._left or not isinstance(answer, calls.Done):
            raise unexpected(answer)
        return isinstance(answer, calls.Done)


class TunnelCheck:
    def __init__(self) -> None:
        self._expected: tuple[type, ...] = (calls.Chunk, calls.Done)

    def is_last(self, answer: calls.Answer) -> bool:
        if not isinstance(answer, self._expected):
            raise unexpected(answer)
        if isinstance(answer, calls.Done):
            self._expected = (calls.FileEnd,)
        return isinstance(answer, calls.FileEnd)


class OutputCheck:
    """Each stream must go on exactly where it left off."""

    def __init__(self, stdout_offset: int, stderr_offset: int, follow: bool) -> None:
        self._offsets = {"stdout": stdout_offset, "stderr": stderr_offset}
        self._follow = follow
        self._frames = 0
        self._data_bytes = 0

    def is_last(self, answer: calls.Answer) -> bool:
        match answer:
            case calls.Output():
                self._data_bytes += len(answer.data)
                self._advance(answer.stream, answer.offset, len(answer.data))
            case calls.Gap():
                self._advance(answer.stream, answer.offset, answer.size_bytes)
            case calls.Exit():
                return True
            case calls.Done() if not self._follow:
                return True
            case _:
                raise unexpected(answer)
        return False

    def _advance(self, stream: str, offset: int, size_bytes: int) -> None:
        if offset != self._offsets[stream] or not 0 < size_bytes <= _MAX_OFFSET - offset:
            raise garbage(f"{size_bytes} bytes of {stream} at offset {offset}")
        self._offsets[stream] += size_bytes
        self._frames += 1
        if not self._follow and (
            self._frames > _MAX_BUFFERED_FRAMES
            or self._data_bytes > len(self._offsets) * protocol.MAX_BUFFERED_BYTES
        ):
            raise garbage("more output than it can hold")


class DownloadCheck:
    def __init__(self) -> None:
        self._size_bytes = 0

    def is_last(self, answer: calls.Answer) -> bool:
        if isinstance(answer, calls.Chunk):
            self._size_bytes += len(answer.data)
            return False
        check_file_end(answer, self._size_bytes)
        return True


def check_file_end(answer: calls.Answer, size_bytes: int) -> None:
    if not isinstance(answer, calls.FileEnd):
        raise unexpected(answer)
    if answer.size_bytes != size_bytes:
        raise garbage(f"a size of {answer.size_bytes} for a file of {size_bytes} bytes")
