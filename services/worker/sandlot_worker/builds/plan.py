"""Turns a recipe's steps into actions for the guest. No I/O."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_worker.builds.defaults import Defaults

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_USER_OF_BASE = "user"
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?[-+])((?:[^{}]|\{\w+\})*))?\})")
_MAX_VARIABLES_LENGTH = 128 * 1024


class Run(Struct, tag=True):
    argv: list[str]
    user: str
    cwd: str
    env: dict[str, str]


class Copy(Struct, tag=True):
    sources: list[str]
    destination: str
    owner: str
    mode: int | None


class MakeFolder(Struct, tag=True):
    path: str
    owner: str


Action = Run | Copy | MakeFolder


def actions(
    recipe: Recipe, defaults: Defaults, values: Mapping[str, str]
) -> Iterator[tuple[Step, Action | None]]:
    """Yields each step with its action, and updates `defaults`. Raises `Failed`."""
    shell = ["/bin/sh", "-c"]
    for step in recipe.steps:
        user = step.user or defaults.user or recipe.steps_user
        cwd = step.folder or defaults.workdir or recipe.steps_folder
        action: Action | None = None
        match step.instruction, step.args:
            case "ENV", (name, argument):
                value = _expanded(step, values[argument], {"PATH": USUAL_PATH} | defaults.env)
                defaults.env = defaults.env | {name: value}
                _check_length(step, sum(len(k) + len(v) for k, v in defaults.env.items()))
            case "USER", (name,):
                defaults.user = name
            case "SHELL", (_, *_):
                shell = list(step.args)
            case "WORKDIR", (folder,):
                defaults.workdir = posixpath.normpath(posixpath.join(cwd, folder))
                action = MakeFolder(defaults.workdir, defaults.user or _USER_OF_BASE)
            case "RUN", _:
                action = Run([*shell, step.text], user, cwd, defaults.env)
            case "COPY", (source, destination, owner, mode):
                bits = int(mode, 8) if mode else None
                action = Copy([source], posixpath.join(cwd, destination), owner, bits)
            case _:
                raise Failed(Cause.BUILD_FAILED, "it was requested before an upgrade; build again")
        yield step, action


def _expanded(step: Step, text: str, variables: Mapping[str, str]) -> str:
    """Puts in `$NAME`, `${NAME}`, `${NAME:-word}` and `${NAME:+word}`, as a shell does."""
    length = 0

    def value_of(found: re.Match[str]) -> str:
        nonlocal length
        value, operator = variables.get(found[1] or found[2]), found[3] or ""
        is_set = bool(value) if operator.startswith(":") else value is not None
        if operator and is_set == operator.endswith("+"):
            value = _expanded(step, found[4], variables)
        elif operator.endswith("+"):
            value = ""
        _check_length(step, length := length + len(value or ""))
        return value or ""

    return _VARIABLE.sub(value_of, text)


def _check_length(step: Step, length: int) -> None:
    if length > _MAX_VARIABLES_LENGTH:
        why = f"the variables hold over {_MAX_VARIABLES_LENGTH} characters"
        raise Failed(Cause.BUILD_FAILED, f"line {step.line}: {why}")
