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
from sandlot_cli.errors import FAILURE, OWN_FAILURE, USAGE_ERROR, CliError, explain
from sandlot_cli.interrupts import Interrupted
from sandlot_cli.output import warn

SANDBOX_COMMANDS = {
    "run": ("running:run", "Run a command in a new sandbox, then delete the sandbox."),
    "create": ("lifecycle:create", "Create a sandbox and print its id."),
    "exec": ("running:exec_", "Run a command in a sandbox."),
    "shell": ("running:shell", "Open a terminal in a sandbox, or in a new one."),
    "ps": ("processes:ps", "List a sandbox's commands."),
    "attach": ("processes:attach", "Show a command's output, and follow it to its end."),
    "kill": ("processes:kill", "Signal a command and all that it started."),
    "cp": ("copying:cp", "Copy a file or a folder into or out of a sandbox."),
    "files": ("files:app", "List, move, remove or watch a sandbox's files."),
    "port": ("ports:port", "Print the URL of a server in a sandbox."),
    "forward": ("ports:forward", "Lead a local TCP port to a sandbox's."),
    "stats": ("processes:stats", "Show sandboxes' use of CPU, memory and disk."),
    "ls": ("viewing:ls", "List sandboxes, newest first."),
    "inspect": ("viewing:inspect", "Show all that is known of sandboxes."),
    "pause": ("lifecycle:pause", "Freeze sandboxes in memory."),
    "suspend": ("lifecycle:suspend", "Store sandboxes' memory and disk, and free their VMs."),
    "wake": ("lifecycle:wake", "Let paused or suspended sandboxes run again."),
    "fork": ("snapshots:fork", "Make running copies of a sandbox and print their ids."),
    "snapshot": ("snapshots:app", "Take a snapshot of a sandbox; list or delete snapshots."),
    "rollback": ("snapshots:rollback", "Put a sandbox back as it was in a snapshot."),
    "update": ("lifecycle:update", "Change sandboxes' timers and metadata."),
    "network": ("network:network", "Show or replace a sandbox's network policy."),
    "template": ("templates:app", "Build, list, tag or delete templates."),
    "secret": ("secrets:secret", "Store, list or delete secrets for the egress gateway."),
    "rm": ("lifecycle:rm", "Delete sandboxes, in whatever state."),
    "events": ("viewing:events", "Show the history, oldest first."),
    "webhook": ("webhooks:app", "Have events sent to a URL; see and replay deliveries."),
    "usage": ("viewing:usage", "Show the CPU, memory and storage that were used."),
    "mcp": ("mcp:mcp", "Serve sandboxes to an MCP client, on standard input and output."),
    "operation": ("viewing:operation", "Show an operation, or wait for it."),
}
STACK_COMMANDS = {
    "up": "Start Sandlot on this machine.",
    "join": "Run a worker on this machine, for a Sandlot elsewhere.",
    "leave": "Move this machine's sandboxes away, before it stops.",
    "down": "Suspend every sandbox, and stop the local stack.",
    "status": "Show the local stack's processes.",
    "env": "Print the settings that reach the local stack.",
    "doctor": "Check this host and say how to mend what is missing.",
    "install": "Download Firecracker, the VMM for hosts with KVM.",
    "serve": "Run one service, configured by SANDLOT_* variables.",
}
# How many words of their own these take before the command that they run.
RUNNERS = {"run": 0, "exec": 1}
_USERS_OF_SERVER_CODE = ("up", "join", "leave", "down", "serve", "admin")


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
    summary = "Manage tenants, keys, workers and deployments."
    app.command("sandlot_cli.admin:app", name="admin", help=summary, group=stack)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    name = tokens[0] if tokens else ""
    # httpx's own command line, which it treats as optional, is a third of our start-up time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    if name != "serve":
        # Collections during the imports and at the exit would be another quarter. A command
        # that runs for long still collects, only less often.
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
        _warn_of_notes(interrupt)
        sys.exit(128 + (interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT))
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except UnknownCommandError as error:
        # Its own message would import every command, the servers too, to look for a near miss.
        warn(_unknown_command(error.unused_tokens[0] if error.unused_tokens else name, name))
        sys.exit(USAGE_ERROR)
    except CycloptsError as error:
        error.verbose = False
        warn(str(error))
        sys.exit(OWN_FAILURE if name in RUNNERS else USAGE_ERROR)
    except Exception as error:
        if not _is_expected(error):
            raise
        warn(explain(error))
        _warn_of_notes(error)
        sys.exit(OWN_FAILURE if name in RUNNERS else FAILURE)


def _dispatch(name: str, tokens: list[str]) -> None:
    if sys.platform != "linux" and (name in STACK_COMMANDS or name == "admin"):
        raise CliError(f"`{name}` needs Linux; set SANDLOT_URL and SANDLOT_API_KEY to use a server")
    if name in _USERS_OF_SERVER_CODE:
        from sandlot_shared.startup import import_structlog_alone

        import_structlog_alone()
    app = build_app()
    if name in RUNNERS:
        tokens = [name, *mark_command(app[name], tokens[1:], RUNNERS[name])]
    app(tokens)


def _unknown_command(word: str, first_word: str) -> str:
    names = [*SANDBOX_COMMANDS, *STACK_COMMANDS, "admin"]
    if first_word in names:
        return f"unknown command {word!r}; see `sandlot {first_word} --help`"
    near = difflib.get_close_matches(word, names, n=1)
    advice = f"did you mean `{near[0]}`?" if near else "see `sandlot --help`"
    return f"unknown command {word!r}; {advice}"


def _is_expected(error: Exception) -> bool:
    """Anything else is a bug of ours, and keeps its traceback."""
    from sandlot import SandlotError

    return isinstance(error, CliError | SandlotError | OSError)


def _warn_of_notes(error: BaseException) -> None:
    """A note says what a call that was cut short has left behind."""
    for note in getattr(error, "__notes__", ()):
        warn(note)


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes once more as it exits, and would report the failure in its own words.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
