"""Turns a Dockerfile's steps into actions for the guest. No I/O."""

import posixpath
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from sandlot_shared.domain import dockerfile
from sandlot_shared.domain.dockerfile import DockerfileError
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_worker.builds.defaults import Defaults

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_USER_OF_BASE = "user"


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
    recipe: Recipe, defaults: Defaults, given: Mapping[str, str]
) -> Iterator[tuple[Step, Action | None]]:
    """Yields each step with its action, and updates `defaults`. Raises `DockerfileError`."""
    arguments: dict[str, str] = {}
    shell = ["/bin/sh", "-c"]
    for step in recipe.steps:
        known = {"PATH": _USUAL_PATH} | arguments | defaults.env
        user = step.user or defaults.user or recipe.steps_user
        cwd = step.folder or defaults.workdir or recipe.steps_folder
        action: Action | None = None
        match step.instruction:
            case "ARG":
                arguments |= dockerfile.declared(step, known, given)
            case "ENV":
                defaults.env = defaults.env | dockerfile.assigned(step, known)
            case "USER":
                defaults.user = dockerfile.one_word(step.line, step.text, known)
            case "SHELL":
                shell = dockerfile.as_list(step.text) or shell
            case "WORKDIR":
                folder = dockerfile.one_word(step.line, step.text, known)
                defaults.workdir = posixpath.normpath(posixpath.join(cwd, folder))
                action = MakeFolder(defaults.workdir, defaults.user or _USER_OF_BASE)
            case "RUN":
                argv = dockerfile.as_list(step.text) or [*shell, step.text]
                action = Run(argv, user, cwd, arguments | defaults.env)
            case "COPY" | "ADD":
                action = _copy(step, cwd, known)
        dockerfile.check_size(step.line, arguments | defaults.env)
        yield step, action


def _copy(step: Step, cwd: str, known: Mapping[str, str]) -> Copy:
    flags, text = dockerfile.flags_of(step)
    if listed := dockerfile.as_list(text):
        paths = [dockerfile.one_word(step.line, each.replace("'", "\\'"), known) for each in listed]
    else:
        paths = dockerfile.words(step.line, text, known)
    owner, mode = (
        dockerfile.one_word(step.line, flags.get(n, ""), known) for n in ("chown", "chmod")
    )
    if mode and not re.fullmatch(r"[0-7]{3,4}", mode):
        raise DockerfileError(step.line, "--chmod takes an octal mode")
    return Copy(paths[:-1], posixpath.join(cwd, paths[-1]), owner, int(mode, 8) if mode else None)
