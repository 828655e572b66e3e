"""Passes BuildKit's plain progress to a build's log, and finds in it why the build failed."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sandlot_worker.builds.image_relay import with_original_names
from sandlot_worker.builds.log import BuildLog

_MAX_LINE_BYTES = 4 * 1024 * 1024
_KEPT_LINES, _KEPT_CHARACTERS = 300, 2000
_SHOWN_CHARACTERS = 200
# Shorter texts turn up in any log by chance.
_MIN_SECRET_CHARACTERS, _MIN_ARGUMENT_CHARACTERS = 4, 8
_STEP_OUTPUT = re.compile(r"(#\d+ )?\d+\.\d+ ")
_SUMMARY = re.compile(r"^------\n > (.*):\n((?:(?!------\n).*\n)*)------$", re.MULTILINE)
_SOURCE = re.compile(r"^ *(\d+) \| >>> (.*)$", re.MULTILINE)
_ERROR = re.compile(r"^(?:(?:ERROR: )?failed to solve: |ERROR: )", re.MULTILINE)
_STEP_ERROR = re.compile(r"^(#\d+) ERROR: (.+)$", re.MULTILINE)
_EXIT = re.compile(r"did not complete successfully: exit code: (\d+)\s*$")


class StepFailure(NamedTuple):
    step: str
    why: str
    output: str


class BuildkitOutput:
    def __init__(self, log: BuildLog, arguments: Mapping[str, str], secrets: Iterable[str]) -> None:
        self.showed_a_secret = False
        self.read_the_context = False
        self._log = log
        self._unfinished = b""
        self._recent = deque[str](maxlen=_KEPT_LINES)
        self._secrets = _longest_first(dict.fromkeys(secrets, "***"), _MIN_SECRET_CHARACTERS)
        self._arguments = _longest_first(
            {value: f"${{{name}}}" for name, value in arguments.items()}, _MIN_ARGUMENT_CHARACTERS
        )

    def write(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            self._write_line(line.decode(errors="replace"))
        self._unfinished = self._unfinished[:_MAX_LINE_BYTES]

    def failure(
        self, otherwise: str = "BuildKit ended early; a larger memory_mib may help"
    ) -> StepFailure:
        text = "".join(self._recent)
        if not (errors := list(_ERROR.finditer(text))):
            return StepFailure("", otherwise, text)
        why = text[errors[-1].end() :].strip()
        summaries = list(_SUMMARY.finditer(text))
        # Steps that the failure interrupted can have a summary too.
        culprits = [number for number, error in _STEP_ERROR.findall(text) if error in why]
        named = [s for s in summaries if any(f"{number} {s[1]}\n" in text for number in culprits)]
        summary = (named or summaries)[-1] if summaries else None
        if code := _EXIT.search(why):
            why = f"it exited with {code[1]}" + ", as when memory runs out" * (code[1] == "137")
        step, output = summary.groups() if summary else ("", "")
        if source := _SOURCE.findall(text, summaries[-1].end() if summaries else 0):
            words = " ".join(line.removesuffix("\\") for _, line in source).split()
            step = f"line {source[0][0]}: {' '.join(words)}"
        output = re.sub(r"(?m)^\d+\.\d+ ", "", output)
        return StepFailure(step[:_SHOWN_CHARACTERS], why[:_KEPT_CHARACTERS], output)

    def masked(self, text: str) -> str:
        """Puts each argument's name in place of its value, which is in no event."""
        for value, variable in self._arguments:
            text = text.replace(value, variable)
        return text

    def _write_line(self, line: str) -> None:
        for secret, mask in self._secrets:
            if secret in line:
                line, self.showed_a_secret = line.replace(secret, mask), True
        line = with_original_names(line)
        if not _STEP_OUTPUT.match(line):
            self.read_the_context |= line.endswith("[internal] load build context")
            # BuildKit names a step with the arguments put in.
            line = self.masked(line)
        if len(line) > _KEPT_CHARACTERS:
            self._recent.append(f"{line[: _KEPT_CHARACTERS // 2]}…{line[-100:]}\n")
        else:
            self._recent.append(f"{line}\n")
        self._log.write(f"{line}\n".encode())


def _longest_first(masks: Mapping[str, str], min_characters: int) -> list[tuple[str, str]]:
    """Each line of each text with its mask, since BuildKit puts a prefix before every line."""
    lines = {line.strip(): mask for text, mask in masks.items() for line in text.split("\n")}
    long = [(line, mask) for line, mask in lines.items() if len(line) >= min_characters]
    return sorted(long, key=lambda each: -len(each[0]))
