"""Reads a Dockerfile. The parsers on PyPI pass over what they do not understand, in silence."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandlot_shared.domain.recipes import MAX_RECIPE_BYTES, Step

MAX_STEPS = 200
WITHOUT_EFFECT = (
    *("CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME"),
)

_SUPPORTED = ("FROM", "ARG", "ENV", "RUN", "COPY", "ADD", "WORKDIR", "USER", "SHELL")
_FLAGS = {"COPY": ("chown", "chmod", "link"), "ADD": ("chown", "chmod", "link")}
_FLAG = re.compile(r"--([\w-]+)(?:=(\S*))?\s+")
_HEREDOC = re.compile(r"(?<![<\d(])<<-?(['\"]?)[A-Za-z_]\w*\1(?=\s|$)")
_QUOTED = re.compile(r"'[^']*'?|\"(?:\\.|[^\"\\])*\"?")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+])((?:[^{}]|\{\w+\})*))?\})")
_NOT_FOR_ADD = re.compile(r"://|^git@|\.(tar|tgz|tbz2?|txz|tar\.\w+)$")
_MAX_EXPANDED_LENGTH = 128 * 1024


class DockerfileError(ValueError):
    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")


def parse(text: str, arguments: Mapping[str, str]) -> tuple[str, tuple[Step, ...]]:
    """What it is built from, and the steps after that."""
    early: dict[str, str] = {}
    image, steps = None, list[Step]()
    length = 0
    for number, step in enumerate(_instructions(text)):
        _check(step)
        if image is None and step.instruction == "ARG":
            if number == MAX_STEPS:
                raise DockerfileError(step.line, f"there are more than {MAX_STEPS} before FROM")
            early |= declared(step, early, arguments)
            check_size(step.line, early)
        elif image is None and step.instruction == "FROM":
            image = _image(step, early)
        elif image is None:
            raise DockerfileError(step.line, "FROM must come first")
        elif step.instruction == "FROM":
            raise DockerfileError(step.line, "a second stage is not supported")
        elif len(steps) == MAX_STEPS:
            raise DockerfileError(step.line, f"there are more than {MAX_STEPS} instructions")
        elif step.instruction == "ARG" and step.text in early.keys() - arguments.keys():
            # Declared again, it brings its default into the stage.
            quoted = early[step.text].replace("'", "'\\''")
            steps.append(Step(step.line, "ARG", f"{step.text}='{quoted}'"))
            if (length := length + len(quoted)) > MAX_RECIPE_BYTES:
                why = f"with their defaults put in, the ARGs take over {MAX_RECIPE_BYTES} bytes"
                raise DockerfileError(step.line, why)
        else:
            steps.append(step)
    if image is None:
        raise DockerfileError(1, "there is no FROM")
    return image, tuple(steps)


def flags_of(step: Step) -> tuple[dict[str, str], str]:
    """Also gives the text after them."""
    flags, text = {}, step.text
    while found := _FLAG.match(text):
        flags[found[1]], text = found[2] or "", text[found.end() :]
    return flags, text


def as_list(text: str) -> list[str] | None:
    """The words of the JSON form, if the text has it."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), list) and all(isinstance(w, str) for w in found):
            return found
    return None


def words(line: int, text: str, variables: Mapping[str, str], *, split: bool = True) -> list[str]:
    """With quotes and backslashes taken off, and variables put in."""
    found: list[list[str]] = [[]]
    quote, at, length = "", 0, 0
    while at < len(text):
        letter, at = text[at], at + 1
        if letter == quote or (not quote and letter in "'\""):
            quote, piece = "" if quote else letter, ""
        elif letter == "\\" and quote != "'" and (not quote or text[at : at + 1] in '"$\\'):
            piece, at = text[at : at + 1], at + 1
        elif letter == "$" and quote != "'" and (variable := _VARIABLE.match(text, at - 1)):
            piece, at = _value(line, variable, variables), variable.end()
        elif letter == "$" and quote != "'" and text[at : at + 1] == "{":
            raise DockerfileError(line, "of ${…}, only :- and :+ are supported")
        elif letter.isspace() and split and not quote:
            found.append([])
            continue
        else:
            piece = letter
        found[-1].append(piece)
        if (length := length + len(piece)) > _MAX_EXPANDED_LENGTH:
            raise DockerfileError(line, "it is too long with its variables put in")
    if quote:
        raise DockerfileError(line, f"a {quote} is not closed")
    return ["".join(pieces) for pieces in found if pieces]


def check_size(line: int, variables: Mapping[str, str]) -> None:
    if sum(len(name) + len(value) for name, value in variables.items()) > _MAX_EXPANDED_LENGTH:
        raise DockerfileError(line, f"the variables hold over {_MAX_EXPANDED_LENGTH} characters")


def one_word(line: int, text: str, variables: Mapping[str, str]) -> str:
    return "".join(words(line, text, variables, split=False))


def declared(step: Step, known: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """The values that an ARG sets."""
    pairs = [word.partition("=") for word in words(step.line, step.text, known)]
    return {name: given.get(name, value) for name, has, value in pairs if has or name in given}


def assigned(step: Step, known: Mapping[str, str]) -> dict[str, str]:
    """The values that an ENV sets."""
    first, *rest = step.text.split(None, 1)
    if "=" not in first and rest:
        return {first: one_word(step.line, rest[0], known)}
    pairs = [word.partition("=") for word in words(step.line, step.text, known)]
    if not all(name and has for name, has, _ in pairs):
        raise DockerfileError(step.line, "ENV takes NAME=VALUE")
    return {name: value for name, _, value in pairs}


def _value(line: int, variable: re.Match[str], variables: Mapping[str, str]) -> str:
    value, operator = variables.get(variable[1] or variable[2]), variable[3] or ""
    is_set = bool(value) if operator.startswith(":") else value is not None
    if operator and is_set == operator.endswith("+"):
        return one_word(line, variable[4], variables)
    return "" if operator.endswith("+") else value or ""


def _instructions(text: str) -> Iterator[Step]:
    begun: tuple[int, str] | None = None
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        if re.fullmatch(r"\s*#\s*escape\s*=\s*`\s*", line, re.IGNORECASE):
            raise DockerfileError(number, "another escape character is not supported")
        if line.strip() and not line.lstrip().startswith("#"):
            first, so_far = begun or (number, "")
            if line.rstrip().endswith("\\"):
                begun = first, so_far + line.rstrip()[:-1]
            else:
                begun = None
                yield _step(first, so_far + line)
    if begun:
        yield _step(*begun)


def _step(line: int, text: str) -> Step:
    instruction, rest = [*text.strip().split(None, 1), "", ""][:2]
    return Step(line, instruction.upper(), rest)


def _check(step: Step) -> None:
    line, instruction = step.line, step.instruction
    if instruction not in (*_SUPPORTED, *WITHOUT_EFFECT):
        raise DockerfileError(line, f"the instruction {instruction[:40]} is not supported")
    if not step.text:
        raise DockerfileError(line, f"{instruction} needs an argument")
    if instruction in WITHOUT_EFFECT:
        return
    flags, text = flags_of(step)
    if unknown := sorted(flags.keys() - _FLAGS.get(instruction, ())):
        raise DockerfileError(line, f"{instruction} --{unknown[0]} is not supported")
    if instruction in ("RUN", "COPY", "ADD") and _has_heredoc(text):
        raise DockerfileError(line, "a here-document is not supported; COPY a script in")
    if instruction == "SHELL" and not as_list(text):
        raise DockerfileError(line, 'SHELL takes a list, such as ["/bin/bash", "-c"]')
    if instruction == "ENV":
        assigned(step, {})
    elif instruction in ("COPY", "ADD"):
        if len(paths := as_list(text) or words(line, text, {})) < 2:
            raise DockerfileError(line, f"{instruction} needs a source and a destination")
        if instruction == "ADD" and any(map(_NOT_FOR_ADD.search, paths[:-1])):
            raise DockerfileError(line, "ADD of a URL or an archive is not supported; use RUN")
    elif instruction not in ("RUN", "SHELL"):
        words(line, text, {})


def _has_heredoc(text: str) -> bool:
    quoted = {at for found in _QUOTED.finditer(text) for at in range(*found.span())}
    return any(found.start() not in quoted for found in _HEREDOC.finditer(text))


def _image(step: Step, variables: Mapping[str, str]) -> str:
    image, *rest = words(step.line, step.text, variables) or [""]
    if not image or (rest and (len(rest) != 2 or rest[0].upper() != "AS")):
        raise DockerfileError(step.line, "FROM takes one image")
    return image
