"""`sandlot session` and `sandlot context`."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Sandbox, SessionInfo
from sandlot_cli.commands.options import Env, Json, Reference, User, flag, parse_env
from sandlot_cli.output import print_json, show
from sandlot_shared.protocol.wire import DEFAULT_CONTEXT

sessions = App(name="session", help="Open, list or close shells that keep their state.")
contexts = App(name="context", help="Make, list, restart or delete the interpreter's kernels.")

Name = Annotated[str | None, Parameter(help="To use in place of its id.")]
Cwd = Annotated[str | None, Parameter(alias="-w", help="The folder that it starts in.")]
Which = Annotated[str, Parameter(help="Its id or name.")]


@sessions.command(name="create")
def create_session(
    sandbox: Reference,
    name: Name = None,
    /,
    *,
    cwd: Cwd = None,
    user: User = None,
    env: Env = (),
    json: Json = False,
) -> None:
    """Start a shell and print its id. `sandlot exec --session` runs commands in it."""
    session = Sandbox.get(sandbox).session(name, cwd=cwd, user=user, env=parse_env(env))
    if json:
        print_json(session.info())
    else:
        print(session.id)


@sessions.command(name="ls")
def list_sessions(
    sandbox: Reference,
    /,
    *,
    all: Annotated[bool, flag("Include sessions that have ended.", short="-a")] = False,
    json: Json = False,
) -> None:
    """List a sandbox's sessions, oldest first."""
    _show([each for each in Sandbox.get(sandbox).sessions() if all or not each.ended], json)


@sessions.command(name="rm")
def close_session(sandbox: Reference, session: Which, /) -> None:
    """Kill a session's shell, and the command that it runs."""
    Sandbox.get(sandbox).get_session(session).close()


@contexts.command(name="create")
def create_context(
    sandbox: Reference,
    name: Name = None,
    /,
    *,
    cwd: Cwd = None,
    user: User = None,
    json: Json = False,
) -> None:
    """Start another kernel and print its id. `sandlot code --context` runs cells in it."""
    context = Sandbox.get(sandbox).contexts.create(name, cwd=cwd, user=user)
    if json:
        print_json(context)
    else:
        print(context.id)


@contexts.command(name="ls")
def list_contexts(sandbox: Reference, /, *, json: Json = False) -> None:
    """List a sandbox's contexts, oldest first."""
    _show(Sandbox.get(sandbox).contexts.list(), json)


@contexts.command
def interrupt(sandbox: Reference, context: Which = DEFAULT_CONTEXT, /) -> None:
    """Stop the cell that a context runs. Its variables stay."""
    Sandbox.get(sandbox).contexts.interrupt(context)


@contexts.command
def restart(sandbox: Reference, context: Which = DEFAULT_CONTEXT, /) -> None:
    """Replace a context's kernel, and so forget its variables."""
    Sandbox.get(sandbox).contexts.restart(context)


@contexts.command(name="rm")
def delete_context(sandbox: Reference, context: Which, /) -> None:
    """Kill a context's kernel."""
    Sandbox.get(sandbox).contexts.delete(context)


def _show(found: Sequence[SessionInfo], json: bool) -> None:
    rows = [(each.id, each.name or "", each.user, each.cwd or "", _state(each)) for each in found]
    show(found, json, ("ID", "NAME", "USER", "FOLDER", "STATE"), rows)


def _state(info: SessionInfo) -> str:
    if info.ended:
        return f"ended: {info.ended}"
    return f"running {info.command_id}" if info.command_id else "idle"
