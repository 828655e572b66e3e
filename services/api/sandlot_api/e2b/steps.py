"""Translates the steps of E2B's template builder into a recipe's steps. Nothing here does I/O."""

import re
from dataclasses import dataclass, field

from sandlot_api.e2b.bodies import Body
from sandlot_api.e2b.errors import unsupported
from sandlot_api.http import inputs
from sandlot_shared.domain.recipes import Step

USER, HOME = "user", "/home/user"
MAX_STEPS = 200

_LOGIN_SHELL = 'if [ -x /bin/bash ]; then exec /bin/bash -l -c "$0"; fi; exec /bin/sh -l -c "$0"'
# Creates E2B's default user with only the shell, because an image may have no useradd.
_ACCOUNT = f"""
mkdir -p /etc/sudoers.d {HOME} && echo '{USER} ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/{USER}
grep -qs ^{USER}: /etc/passwd && exit
n=1000; while grep -qs ":$n:" /etc/passwd /etc/group; do n=$((n + 1)); done
shell=/bin/sh; [ -x /bin/bash ] && shell=/bin/bash
[ -f /etc/shadow ] && echo '{USER}:*:::::::' >> /etc/shadow
echo {USER}:x:$n:$n::{HOME}:$shell >> /etc/passwd && echo {USER}:x:$n: >> /etc/group
chown $n:$n {HOME}
"""
_ARGUMENT_COUNTS = {"RUN": (1, 2), "COPY": (2, 4), "WORKDIR": (1, 1), "USER": (1, 1)}


class TheirStep(Body):
    type: str
    args: list[str] = []
    force: bool | None = None
    force_upload: bool | None = None
    files_hash: str | None = None


@dataclass
class Translation:
    """The translated steps.

    A step's `line` is the number of E2B's step, or 0 for our setup steps.
    """

    steps: list[Step] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)
    """The values of ENV steps.

    They are passed as build arguments, which stay out of the event log.
    """
    uploads: dict[int, str] = field(default_factory=dict)
    """The hash of each COPY step's files, by step number.

    The build context has the files in a folder named for that number.
    """


def translate(theirs: list[TheirStep], *, needs_account: bool) -> Translation:
    if len(theirs) > MAX_STEPS:
        raise inputs.invalid("steps", f"there are more than {MAX_STEPS}")
    done, user = Translation(), USER
    if needs_account:
        done.steps += [Step(0, "RUN", _ACCOUNT, "root", "/"), Step(0, "USER", USER, args=(USER,))]
    done.steps.append(Step(0, "SHELL", "bash -l -c", args=("/bin/sh", "-c", _LOGIN_SHELL)))
    for number, step in enumerate(theirs, 1):
        kind, args = step.type.upper(), step.args
        if kind == "ENV":
            done.steps += _variables(number, args, done.values)
            continue
        if kind not in _ARGUMENT_COUNTS:
            raise unsupported(f"the build step {step.type}")
        least, most = _ARGUMENT_COUNTS[kind]
        if not (least <= len(args) <= most and all(args[:least])):
            raise inputs.invalid(f"steps[{number - 1}].args", f"do not fit a {kind}")
        if kind == "RUN":
            done.steps.append(Step(number, kind, args[0], user="".join(args[1:])))
        elif kind == "COPY":
            done.uploads[number] = step.files_hash or ""
            done.steps.append(
                Step(number, kind, " ".join(args[:2]), args=_copy(number, user, *args))
            )
        else:
            done.steps.append(Step(number, kind, args[0], args=(args[0],)))
            user = args[0] if kind == "USER" else user
    return done


def _variables(number: int, args: list[str], values: dict[str, str]) -> list[Step]:
    if len(args) % 2:
        raise inputs.invalid(f"steps[{number - 1}].args", "must be names and values in turn")
    steps = []
    for name, value in zip(args[::2], args[1::2], strict=True):
        if not name or "=" in name:
            raise inputs.invalid(f"steps[{number - 1}].args", "has no valid name of a variable")
        values[argument := f"SANDLOT_VALUE_{len(values)}"] = value
        steps.append(Step(number, "ENV", name, args=(name, argument)))
    return steps


def _copy(
    number: int, user: str, source: str, destination: str, owner: str = "", mode: str = ""
) -> tuple[str, ...]:
    """The source, the destination, the owner and the mode of a COPY.

    The upload holds only the files that a pattern matched, so everything below the pattern's fixed
    prefix is copied.
    """
    parts = [str(number), *source.split("/")]
    if patterns := [at for at, part in enumerate(parts) if re.search(r"[*?\[{]", part)]:
        parts, destination = parts[: patterns[0]], destination + "/"
    if not (re.fullmatch(r"[\w.:-]*", owner or user) and re.fullmatch(r"([0-7]{3,4})?", mode)):
        raise inputs.invalid(f"steps[{number - 1}].args", "has no valid owner and mode")
    return "/".join(parts), destination, owner or user, mode
