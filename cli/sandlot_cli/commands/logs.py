"""logs: prints a sandbox's record as a transcript, in which no guest's text is a control code."""

import base64
import re
import sys
from collections import Counter
from contextlib import closing
from typing import Annotated

from cyclopts import Parameter, validators

from sandlot import CommandInfo
from sandlot_cli.commands.options import Json, find_live_or_deleted, flag
from sandlot_cli.errors import CliError
from sandlot_cli.output import plain, print_json, size

# Colours and cursor movements. They hold no text, so leaving them out hides nothing.
_CONTROL_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LINE_BREAK = re.compile(r"\r*\n|\r+")
# Every line of output has a margin, so that none can pass for a line of ours.
_MARGINS = {"stdout": "  | ", "stderr": "  ! "}
_ENDINGS = {
    "exited": "exit {}",
    "signaled": "killed by a signal (exit {})",
    "timed_out": "timed out",
    "out_of_memory": "out of memory",
    "sandbox_lost": "lost with its VM",
}


def logs(
    sandbox: Annotated[str, Parameter(help="An id or a name, also of a deleted sandbox.")],
    /,
    *,
    follow: Annotated[bool, flag("Go on until the sandbox is deleted.", short="-f")] = False,
    last: Annotated[
        int | None,
        Parameter(alias="-n", help="Begin with the last N.", validator=validators.Number(gte=0)),
    ] = None,
    json: Json = False,
) -> None:
    box = find_live_or_deleted(sandbox)
    if not box.info().record:
        raise CliError(
            f"{sandbox} has no record of its commands; create a sandbox with --record. "
            f"`sandlot events {box.id}` shows the programs that it ran"
        )
    transcript = Transcript(follow)
    with closing(
        box.logs(follow=follow, last=last, output="text" if json else "base64")
    ) as entries:
        for entry in entries:
            if json:
                print_json(entry, one_line=True)
            else:
                transcript.show(entry)


class Transcript:
    """Takes each entry again whenever it has changed, and prints what is new."""

    def __init__(self, follow: bool) -> None:
        self._follow = follow
        self._current = ""
        self._begun: set[str] = set()
        self._printed_bytes = Counter[tuple[str, str]]()

    def show(self, entry: CommandInfo) -> None:
        lines = [
            *self._new_lines(entry, "stdout", entry.stdout, entry.stdout_bytes),
            *self._new_lines(entry, "stderr", entry.stderr, entry.stderr_bytes),
        ]
        if entry.outcome or not self._follow:
            lines.append(f"  = {_ending(entry)}")
        if entry.id not in self._begun:
            lines[:0] = _heading(entry)
        elif not lines:
            return
        elif entry.id != self._current:
            lines.insert(0, f"{_heading(entry)[0]} (continued)")
        self._begun.add(entry.id)
        self._current = entry.id
        print(*lines, sep="\n")
        sys.stdout.flush()

    def _new_lines(
        self, entry: CommandInfo, stream: str, encoded: str | None, size_bytes: int
    ) -> list[str]:
        kept, lines = base64.b64decode(encoded or ""), []
        kept_from, printed = size_bytes - len(kept), self._printed_bytes[entry.id, stream]
        if printed < kept_from:
            lines.append(f"  … {size(kept_from - printed)} of {stream} were not kept")
            printed = kept_from
        new = kept[printed - kept_from :]
        if self._follow and not entry.outcome:
            # An unfinished line may end inside a character or a control sequence.
            new = new[: new.rfind(b"\n") + 1]
        self._printed_bytes[entry.id, stream] = printed + len(new)
        text = _CONTROL_SEQUENCE.sub("", new.decode(errors="backslashreplace"))
        return lines + [_MARGINS[stream] + each for each in _plain_lines(text)]


def _heading(entry: CommandInfo) -> list[str]:
    first, *rest = _plain_lines(entry.line) or ["(login shell)"]
    user = f"{entry.user}@{entry.service}" if entry.service else entry.user
    place = plain(" ".join(each for each in (user, entry.cwd) if each))
    prompt = ">>>" if entry.kind == "code" else "$"
    return [
        f"{entry.started_at.astimezone():%Y-%m-%d %H:%M:%S} {place} {prompt} {first}",
        *(f"  > {each}" for each in rest),
        *["  … the rest of the command was not kept"] * entry.line_truncated,
    ]


def _ending(entry: CommandInfo) -> str:
    if entry.outcome is None:
        return "still running"
    ending = _ENDINGS.get(entry.outcome, entry.outcome).format(entry.exit_code)
    if entry.duration_s is not None:
        ending += f" after {entry.duration_s:.2f} s"
    return ending + "; its last output may be missing" * entry.incomplete


def _plain_lines(text: str) -> list[str]:
    lines = _LINE_BREAK.split(text)
    return [
        "\t".join(map(plain, each.split("\t"))) for each in (lines if lines[-1] else lines[:-1])
    ]
