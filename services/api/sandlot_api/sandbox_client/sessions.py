"""Opens and finds sessions and contexts. Only the guest knows them, so a fork has them too."""

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client import client
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime.ids import Kind


async def create(
    caller: Caller, sandbox: str, body: wire.CreateContext, idempotency_key: str | None = None
) -> wire.SessionInfo:
    env = body.env if isinstance(body, wire.CreateSession) else None
    opening = calls.OpenSession(
        kind="context" if env is None else "session",
        id=await caller.id_in(
            sandbox, Kind.CONTEXT if env is None else Kind.SESSION, idempotency_key
        ),
        fingerprint=caller.fingerprint(body),
        name=body.name,
        user=body.user,
        cwd=body.cwd,
        env=env or {},
    )
    return (await client.collect_one(caller, sandbox, opening, calls.SessionStatus)).info


async def find(
    caller: Caller, sandbox: str, kind: calls.SessionKind, only: str = ""
) -> list[wire.SessionInfo]:
    listing = calls.ListSessions(kind, only)
    return [e.info for e in await client.collect(caller, sandbox, listing, calls.SessionStatus)]


async def get(
    caller: Caller, sandbox: str, kind: calls.SessionKind, reference: str
) -> wire.SessionInfo:
    return (await find(caller, sandbox, kind, reference))[0]
