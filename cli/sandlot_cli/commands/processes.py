"""ps, attach, kill and stats."""

import shlex
import sys
from typing import Annotated

from cyclopts import Parameter

from sandlot import CommandInfo, Sandbox
from sandlot_cli.commands.batch import for_each
from sandlot_cli.commands.options import Json, Reference, flag
from sandlot_cli.commands.stdio import add_to_policy, stream_command
from sandlot_cli.errors import CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import age, print_json, print_table, size

CommandId = Annotated[str, Parameter(help="A command's id, or a unique prefix of it.")]

# Linux's signal numbers, which differ from those of macOS.
_SIGNALS = {"HUP": 1, "INT": 2, "QUIT": 3, "KILL": 9, "USR1": 10, "USR2": 12, "TERM": 15}
_SIGNALS |= {"CONT": 18, "STOP": 19}
_SHOWN_CHARACTERS = 60


def ps(
    sandbox: Reference,
    /,
    *,
    all: Annotated[bool, flag("Include commands that have ended.", short="-a")] = False,
    json: Json = False,
) -> None:
    known = Sandbox.get(sandbox).commands(source="guest")
    found = [each for each in known if all or each.outcome is None]
    if json:
        print_json(found)
    else:
        print_table([("ID", "PID", "USER", "STARTED", "STATE", "COMMAND"), *map(_row, found)])


def attach(
    sandbox: Reference,
    command: CommandId,
    /,
    *,
    interactive: Annotated[bool, flag("Pass standard input on.", short="-i")] = False,
) -> int:
    box = Sandbox.get(sandbox)
    info = _find(box, command)
    on_interrupt(interrupt)
    with box.command(info.id).stream() as output:
        # Ignore the returned code: lost output is no failure of a command that we did not start.
        stream_command(
            output,
            add_to_policy(sandbox),
            interactive=interactive or (info.pty and sys.stdin.isatty()),
            terminal=info.pty,
            started_here=False,
        )
    return output.exit_code or 0


def kill(
    sandbox: Reference,
    command: CommandId,
    /,
    *,
    signal: Annotated[str, Parameter(alias="-s", help="A name or a number.")] = "KILL",
) -> None:
    name = signal.upper().removeprefix("SIG")
    if not (name.isdecimal() or name in _SIGNALS):
        raise CliError(f"--signal takes a number, or one of {', '.join(_SIGNALS)}")
    box = Sandbox.get(sandbox)
    box.command(_find(box, command).id).signal(_SIGNALS.get(name) or int(name))


def stats(*sandbox: Reference, json: Json = False) -> int:
    found = list(for_each(sandbox, Sandbox.metrics))
    rows = [
        (
            reference,
            f"{each.cpu_percent:.0f}%",
            f"{size(each.memory_used_bytes)} of {size(each.memory_total_bytes)}",
            f"{size(each.disk_used_bytes)} of {size(each.disk_total_bytes)}",
        )
        for reference, each in found
    ]
    if json:
        print_json(dict(found))
    else:
        print_table([("SANDBOX", "CPU", "MEMORY", "DISK"), *rows])
    return int(len(found) < len(sandbox))


def _find(box: Sandbox, prefix: str) -> CommandInfo:
    found = [each for each in box.commands(source="guest") if each.id.startswith(prefix)]
    if len(found) != 1:
        how_many = "more than one command" if found else "no command"
        raise CliError(f"{how_many} of {box.id} begins with {prefix}; see `sandlot ps -a`")
    return found[0]


def _row(info: CommandInfo) -> tuple[str, ...]:
    state = f"{info.outcome} ({info.exit_code})" if info.outcome else "running"
    words = shlex.join(info.argv)[:_SHOWN_CHARACTERS] if any(info.argv) else "(login shell)"
    user = f"{info.user}@{info.service}" if info.service else info.user
    return info.id, str(info.pid), user, age(info.started_at), state, words
