"""The entry point. Commands are imported on use, so a client command loads no server code."""

import atexit
import difflib
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Group, UnknownCommandError

from sandlot_cli.command_line import mark_command
from sandlot_cli.errors import FAILURE, OWN_FAILURE, SECRET_USAGE, USAGE_ERROR, CliError, explain
from sandlot_cli.interrupts import Interrupted
from sandlot_cli.output import warn

SANDBOX_COMMANDS = {
    "run": ("run:run", "Run a command in a new sandbox, then delete the sandbox."),
    "create": ("lifecycle:create", "Create a sandbox and print its id."),
    "exec": ("run:exec_", "Run a command in a sandbox."),
    "shell": ("run:shell", "Open a terminal in a sandbox, or in a new one."),
    "session": ("sessions:sessions", "Open, list or close shells that keep their state."),
    "code": ("code:code", "Run Python as a notebook's cell, in a sandbox of `science`."),
    "context": ("sessions:contexts", "Make, list, restart or delete the interpreter's kernels."),
    "ps": ("processes:ps", "List a sandbox's commands."),
    "logs": ("logs:logs", "Show or follow the record of a sandbox's commands and output."),
    "attach": ("processes:attach", "Show a command's output, and follow it to its end."),
    "kill": ("processes:kill", "Signal a command and all that it started."),
    "cp": ("copy:cp", "Copy a file or a folder into or out of a sandbox."),
    "files": ("files:app", "List, move, remove or watch a sandbox's files."),
    "port": ("ports:port", "Print the URL of a server in a sandbox."),
    "link": ("ports:link", "List or revoke the links to a sandbox's ports."),
    "forward": ("ports:forward", "Lead a local TCP port to a sandbox's."),
    "stats": ("processes:stats", "Show sandboxes' use of CPU, memory and disk."),
    "ls": ("show:ls", "List sandboxes, newest first."),
    "inspect": ("show:inspect", "Show all that is known of sandboxes."),
    "pause": ("lifecycle:pause", "Freeze sandboxes in memory."),
    "suspend": ("lifecycle:suspend", "Store sandboxes' memory and disk, and free their VMs."),
    "wake": ("lifecycle:wake", "Let paused or suspended sandboxes run again."),
    "move": ("lifecycle:move", "Take a sandbox to another region, with its id and its memory."),
    "fork": ("snapshots:fork", "Make running copies of a sandbox and print their ids."),
    "snapshot": ("snapshots:app", "Take a snapshot of a sandbox; list or delete snapshots."),
    "rollback": ("snapshots:rollback", "Put a sandbox back as it was in a snapshot."),
    "resize": ("resize:resize", "Change a sandbox's CPUs, memory or disk, and keep its files."),
    "update": ("lifecycle:update", "Change sandboxes' timers and metadata."),
    "network": ("network:network", "Show or replace a sandbox's network policy."),
    "template": ("templates:app", "Build, list, tag or delete templates."),
    "volume": ("volumes:app", "Make, list, commit or delete disks that outlive sandboxes."),
    "secret": ("secrets:secret", "Store, list or delete secrets for the egress gateway."),
    "rm": ("lifecycle:rm", "Delete sandboxes, in whatever state."),
    "events": ("events:events", "Show the history, oldest first."),
    "webhook": ("webhooks:app", "Have events sent to a URL; see and replay deliveries."),
    "key": ("keys:app", "Make, list or revoke your tenant's API keys."),
    "usage": ("show:usage", "Show the CPU, memory and storage that were used."),
    "mcp": ("mcp:mcp", "Serve sandboxes to an MCP client, on standard input and output."),
    "operation": ("operations:app", "List, show, wait for or cancel operations."),
}
STACK_COMMANDS = {
    "up": "Start Sandlot on this machine.",
    "join": "Run a worker on this machine, for a Sandlot elsewhere.",
    "leave": "Move this machine's sandboxes away, before it stops.",
    "down": "Suspend every sandbox, and stop the local stack.",
    "status": "Show the local stack's processes.",
    "env": "Print the settings that reach the local stack.",
    "doctor": "Check this host and say how to fix what is missing.",
    "install": "Download Firecracker, the VMM for hosts with KVM.",
    "serve": "Run one service, configured by SANDLOT_* variables.",
}
BACKUP_COMMANDS = {
    "backup": ("app", "Back up a running stack; list, verify or release backups."),
    "restore": ("restore", "Make a new stack from a backup."),
}
# The commands that run a user's command, each with the number of arguments that come before it.
RUNNERS = {"run": 0, "exec": 1}
_USERS_OF_SERVER_CODE = ("up", "join", "leave", "down", "serve", "admin", *BACKUP_COMMANDS)


def installed_version() -> str:
    from importlib.metadata import version

    return version("sandlot")


def build_app() -> App:
    app = App(
        name="sandlot",
        help="Self-hosted microVM sandboxes for AI agents.",
        version=installed_version,
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    sandboxes, stack = Group("Sandboxes", sort_key=0), Group("The stack", sort_key=1)
    app["--help"].group = app["--version"].group = Group("Options", sort_key=2)
    for order, (name, (target, summary)) in enumerate(SANDBOX_COMMANDS.items()):
        path = f"sandlot_cli.commands.{target}"
        app.command(path, name=name, help=summary, group=sandboxes, sort_key=order)
    for order, (name, summary) in enumerate(STACK_COMMANDS.items()):
        path = f"sandlot_cli.stack.commands:{name}"
        app.command(path, name=name, help=summary, group=stack, sort_key=order)
    for name, (target, summary) in BACKUP_COMMANDS.items():
        path = f"sandlot_cli.backup.commands:{target}"
        app.command(path, name=name, help=summary, group=stack, sort_key=len(STACK_COMMANDS))
    summary = "Manage tenants, keys, workers and deployments."
    app.command("sandlot_cli.admin:app", name="admin", help=summary, group=stack)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    name = tokens[0] if tokens else ""
    # Keep httpx from importing its optional command line, which is a third of our start-up time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if name != "serve":
        # Garbage collection during the imports and at exit would cost another quarter. A
        # long-running command still collects, only less often.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _dispatch(name, tokens)
        finally:
            _flush_output()
    except KeyboardInterrupt as interrupt:
        _print_notes(interrupt)
        sys.exit(128 + (interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT))
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except UnknownCommandError as error:
        # Cyclopts's message would import every command, the servers too, to suggest a similar name.
        warn(_unknown_command(error.unused_tokens[0] if error.unused_tokens else name, name))
        sys.exit(USAGE_ERROR)
    except CycloptsError as error:
        error.verbose = False
        # The parser quotes what it did not expect, which here would be the secret.
        warn(SECRET_USAGE if tokens[:2] == ["secret", "set"] else str(error))
        sys.exit(OWN_FAILURE if name in RUNNERS else USAGE_ERROR)
    except Exception as error:
        if not _is_expected(error):
            raise
        warn(explain(error))
        _print_notes(error)
        sys.exit(OWN_FAILURE if name in RUNNERS else FAILURE)


def _dispatch(name: str, tokens: list[str]) -> None:
    if sys.platform != "linux" and name in (*STACK_COMMANDS, *BACKUP_COMMANDS, "admin"):
        raise CliError(f"`{name}` needs Linux; set SANDLOT_URL and SANDLOT_API_KEY to use a server")
    if name in _USERS_OF_SERVER_CODE:
        from sandlot_shared.runtime.startup import import_structlog_alone

        import_structlog_alone()
    app = build_app()
    if name in RUNNERS:
        tokens = [name, *mark_command(app[name], tokens[1:], RUNNERS[name])]
    app(tokens)


def _unknown_command(word: str, first_word: str) -> str:
    names = [*SANDBOX_COMMANDS, *STACK_COMMANDS, *BACKUP_COMMANDS, "admin"]
    if first_word in names:
        return f"unknown command {word!r}; see `sandlot {first_word} --help`"
    near = difflib.get_close_matches(word, names, n=1)
    advice = f"did you mean `{near[0]}`?" if near else "see `sandlot --help`"
    return f"unknown command {word!r}; {advice}"


def _is_expected(error: Exception) -> bool:
    """Whether to print the error as one line. Any other error is a bug, and keeps its traceback."""
    from sandlot import SandlotError

    return isinstance(error, CliError | SandlotError | OSError)


def _print_notes(error: BaseException) -> None:
    """Prints the error's notes, in which an interrupted call says what it has left behind."""
    for note in getattr(error, "__notes__", ()):
        warn(note)


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes once more as it exits, and would report the failure in its own words.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
