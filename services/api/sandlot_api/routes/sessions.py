"""Sessions and the interpreter's contexts. Their commands and cells have routes of their own."""

from litestar import delete, get, post

from sandlot_api import sandbox_client
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import USE
from sandlot_api.sandbox_client import sessions
from sandlot_shared.protocol import calls, wire

_SESSIONS = "/sandboxes/{sandbox:str}/sessions"
_CONTEXTS = "/sandboxes/{sandbox:str}/contexts"


@post(_SESSIONS, opt=USE, operation_class=takes(wire.CreateSession))
async def create_session(
    request: HttpRequest, sandbox: str, idempotency_key: IdempotencyKey = None
) -> wire.SessionInfo:
    """Starts a shell. A command with this `session` runs in it."""
    body = await inputs.read_body(request, wire.CreateSession)
    inputs.check_env(body.env)
    return await sessions.create(caller_of(request), sandbox, body, idempotency_key)


@get(_SESSIONS, opt=USE)
async def list_sessions(request: HttpRequest, sandbox: str) -> wire.Page[wire.SessionInfo]:
    """The open sessions, and the ended ones that the guest remembers, oldest first."""
    return wire.Page(await sessions.find(caller_of(request), sandbox, "session"), None)


@get(_SESSIONS + "/{session:str}", opt=USE)
async def get_session(request: HttpRequest, sandbox: str, session: str) -> wire.SessionInfo:
    return await sessions.get(caller_of(request), sandbox, "session", session)


@delete(_SESSIONS + "/{session:str}", opt=USE)
async def close_session(request: HttpRequest, sandbox: str, session: str) -> None:
    """Kills the shell and the command that it runs. Earlier commands' background jobs live on."""
    await sandbox_client.send(caller_of(request), sandbox, calls.CloseSession("session", session))


@post(_CONTEXTS, opt=USE, operation_class=takes(wire.CreateContext))
async def create_context(
    request: HttpRequest, sandbox: str, idempotency_key: IdempotencyKey = None
) -> wire.SessionInfo:
    """Starts another kernel, with variables of its own."""
    body = await inputs.read_body(request, wire.CreateContext)
    return await sessions.create(caller_of(request), sandbox, body, idempotency_key)


@get(_CONTEXTS, opt=USE)
async def list_contexts(request: HttpRequest, sandbox: str) -> wire.Page[wire.SessionInfo]:
    return wire.Page(await sessions.find(caller_of(request), sandbox, "context"), None)


@get(_CONTEXTS + "/{context:str}", opt=USE)
async def get_context(request: HttpRequest, sandbox: str, context: str) -> wire.SessionInfo:
    return await sessions.get(caller_of(request), sandbox, "context", context)


@post(_CONTEXTS + "/{context:str}/restart", opt=USE, status_code=204)
async def restart_context(
    request: HttpRequest, sandbox: str, context: str, idempotency_key: IdempotencyKey = None
) -> None:
    """Replaces its kernel, and so forgets its variables."""
    restart = calls.RestartContext(context, idempotency_key)
    await sandbox_client.send(caller_of(request), sandbox, restart)


@delete(_CONTEXTS + "/{context:str}", opt=USE)
async def delete_context(request: HttpRequest, sandbox: str, context: str) -> None:
    await sandbox_client.send(caller_of(request), sandbox, calls.CloseSession("context", context))


ROUTES = [
    create_session,
    list_sessions,
    get_session,
    close_session,
    create_context,
    list_contexts,
    get_context,
    restart_context,
    delete_context,
]
