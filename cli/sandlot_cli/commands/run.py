"""run, exec and shell."""

import os
import posixpath
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from cyclopts import Parameter

from sandlot import OutputStream, Sandbox, SandlotError
from sandlot.options import CommandOptions
from sandlot_cli.commands import copy
from sandlot_cli.commands.options import (
    Env,
    NewSandbox,
    Reference,
    Service,
    User,
    flag,
    parse_env,
    repeated,
)
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.commands.stdio import (
    add_to_policy,
    forward_interrupts,
    stream_command,
    terminal_size,
)
from sandlot_cli.commands.timers import NO_TIMERS, Timers
from sandlot_cli.errors import OWN_FAILURE, CliError, explain
from sandlot_cli.interrupts import ignore_interrupts, interrupt, on_interrupt
from sandlot_cli.output import print_json, warn

Words = Annotated[str, Parameter(help="The program and its arguments. No shell reads them.")]

_NOT_FOUND = 127
_SHELL_SYNTAX = re.compile(r"[\s|&;<>$`*=]")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    shell: Annotated[bool, flag("The command is one line for the shell.", short="-c")] = False
    cwd: Annotated[str | None, Parameter(alias="-w", help="The working folder.")] = None
    user: User = None
    service: Service = None
    timeout: Annotated[
        float | None, Parameter(help="Kill the command then, and exit 124.", metavar="SECONDS")
    ] = None
    interactive: Annotated[bool, flag("Pass standard input on.", short="-i")] = False
    tty: Annotated[bool, flag("Give the command a terminal.", short="-t")] = False
    json: Annotated[bool, flag("Print the outcome and the output as one JSON object.")] = False

    def command(self, words: Sequence[str]) -> str | Sequence[str]:
        """What the SDK takes: a string for the shell, or else a program and its arguments."""
        if self.shell and len(words) != 1:
            raise CliError("-c takes one word; quote the whole line, as in -c 'cd repo && ls'")
        return words[0] if self.shell else words

    def suggest_shell(self, words: Sequence[str]) -> None:
        """For a program that may not exist, since its name looks like a line for the shell."""
        if not self.shell and (words[0] == "cd" or _SHELL_SYNTAX.search(words[0])):
            line = shlex.quote(" ".join(words))
            warn(f"the first word names a program; for the shell to read it, write: -c {line}")

    def options(self) -> CommandOptions:
        return {
            "cwd": self.cwd,
            "user": self.user,
            "service": self.service,
            "timeout_s": self.timeout,
            "stdin": self.interactive or None,
            "pty": terminal_size() if self.tty else None,
        }

    def stream_command(self, output: OutputStream, remedy: str) -> int:
        return stream_command(
            output, remedy, json=self.json, interactive=self.interactive, terminal=self.tty
        )

    def inside(self, path: str) -> str:
        """Resolves a copied file's path against the command's working folder."""
        return posixpath.join(self.cwd or "", path)


_LOGIN_SHELL = ("/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}" -l')
# A string runs in bash if the container has that, and else in sh.
_SERVICE_SHELL = 'exec "$0"'
_ADD_TO_OPTIONS = "to let it through, add {}"
_DEFAULT_RUN = RunOptions()
_DEFAULT_SANDBOX = NewSandbox()


def run(
    *command: Words,
    copy_in: Annotated[
        tuple[str, ...], repeated("Copy a file or a folder in first.", "SRC[:DEST]")
    ] = (),
    copy_out: Annotated[
        tuple[str, ...], repeated("Copy a file or a folder out after.", "SRC[:DEST]")
    ] = (),
    keep: Annotated[bool, flag("Keep the sandbox, and print its id on standard error.")] = False,
    run_options: RunOptions = _DEFAULT_RUN,
    new: NewSandbox = _DEFAULT_SANDBOX,
    policy: Policy = NO_POLICY,
    timers: Timers = NO_TIMERS,
) -> int:
    if not command:
        raise CliError("name a command, as in `sandlot run -- uname -a`")
    to_run = run_options.command(command)
    uploads, downloads = _copies("--copy-in", copy_in), _copies("--copy-out", copy_out)
    for local, _ in uploads:
        os.stat(local)
    for _, local in downloads:
        copy.check_destination(local)
    options = run_options.options()

    on_interrupt(interrupt)
    box = None
    try:
        box = new.create(timers, policy.body())
        if keep:
            warn(f"keeping {box.id}")
        for local, remote in uploads:
            copy.copy_in(
                box.files, local, run_options.inside(remote), run_options.user, run_options.service
            )
        output = box.stream(to_run, **options)
        try:
            with output:
                code = run_options.stream_command(output, _ADD_TO_OPTIONS)
        finally:
            if keep:
                output.abandon()
        if code == _NOT_FOUND:
            run_options.suggest_shell(command)
        copied = [_copy_out(box, run_options, remote, local) for remote, local in downloads]
        return code or (0 if all(copied) else OWN_FAILURE)
    finally:
        try:
            ignore_interrupts()
        finally:
            if box and not keep:
                _delete(box)


def exec_(
    sandbox: Reference,
    /,
    *command: Words,
    env: Env = (),
    detach: Annotated[
        bool, flag("Start the command, print its id and return.", short="-d")
    ] = False,
    session: Annotated[
        str | None, Parameter(alias="-s", help="Run it in this session, by its id or name.")
    ] = None,
    keep_awake: Annotated[bool, flag("The sandbox is not idle while the command runs.")] = False,
    run_options: RunOptions = _DEFAULT_RUN,
) -> int:
    if not command:
        raise CliError(f"name a command, as in `sandlot exec {sandbox} uname -a`")
    to_run, options = run_options.command(command), run_options.options()
    options["env"] = parse_env(env)
    options["keep_awake"], options["session"] = keep_awake, session
    box = Sandbox.get(sandbox)
    if detach:
        started = box.start(to_run, **options)
        run_options.suggest_shell(command)
        if run_options.json:
            print_json({"id": started.id})
        else:
            print(started.id)
        return 0
    output = box.stream(to_run, **options)
    on_interrupt(interrupt)
    try:
        with output:
            forward_interrupts(output.command)
            code = run_options.stream_command(output, add_to_policy(sandbox))
    finally:
        output.abandon()
    if code == _NOT_FOUND:
        run_options.suggest_shell(command)
    return code


def shell(
    sandbox: Annotated[
        str | None, Parameter(help="By default a new one, which is deleted afterwards.")
    ] = None,
    /,
    *,
    user: User = None,
    service: Service = None,
    new: NewSandbox = _DEFAULT_SANDBOX,
    policy: Policy = NO_POLICY,
) -> int:
    if sandbox and (replace(new, env=()) != _DEFAULT_SANDBOX or policy != NO_POLICY):
        raise CliError("the options for a new sandbox do not go with one that exists")
    on_interrupt(interrupt)
    box = Sandbox.get(sandbox) if sandbox else new.create(NO_TIMERS, policy.body())
    run_options = RunOptions(user=user, service=service, interactive=True, tty=sys.stdin.isatty())
    # The guest has terminfo entries for these two, but not for every terminal.
    term = "xterm-256color" if os.environ.get("TERM") != "dumb" else "dumb"
    options = run_options.options()
    options["env"] = {"TERM": term} | parse_env(new.env)
    without_terminal = _SERVICE_SHELL if service else _LOGIN_SHELL
    output = box.stream(None if run_options.tty else without_terminal, **options)
    try:
        with output:
            return run_options.stream_command(
                output, add_to_policy(sandbox) if sandbox else _ADD_TO_OPTIONS
            )
    finally:
        ignore_interrupts()
        output.abandon()
        if not sandbox:
            _delete(box)


def _copies(option: str, specs: Sequence[str]) -> list[tuple[str, str]]:
    parts = [spec.partition(":") for spec in specs]
    if not all(source for source, _, _ in parts):
        raise CliError(f"{option} takes SRC or SRC:DEST")
    return [(source, destination) for source, _, destination in parts]


def _copy_out(box: Sandbox, run_options: RunOptions, remote: str, local: str) -> bool:
    """Reports a failure and goes on, because the sandbox and its other files are about to go."""
    try:
        copy.copy_out(
            box.files, run_options.inside(remote), local, run_options.user, run_options.service
        )
    except (CliError, SandlotError, OSError) as error:
        warn(f"--copy-out {remote}: {explain(error)}")
        return False
    return True


def _delete(box: Sandbox) -> None:
    try:
        box.delete()
    except SandlotError as error:
        raise CliError(f"{error.message}; delete the sandbox with `sandlot rm {box.id}`") from error
