"""Reads a sandbox's record, in any state of the sandbox and without waking it."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client.connection import SandboxMoved, WorkerUnreachable, exchange
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import calls, wire
from sandlot_shared.store.paging import Batch
from sandlot_shared.store.state.record import reading, writing

# Longer than a worker waits for its guest.
_WORKER_TIMEOUT_S = 5


async def search(caller: Caller, sandbox: Sandbox, query: reading.Query) -> Batch[wire.CommandInfo]:
    if not sandbox.spec.record:
        message = f"sandbox {sandbox.id} has no record of its commands: it was created without one"
        raise RequestError(Code.WRONG_STATE, message)
    await _store_latest(caller, sandbox, query.ids)
    return await reading.search(caller.store, caller.backend.encryption_key, sandbox, query)


async def find(caller: Caller, sandbox: Sandbox, command_id: str) -> wire.CommandInfo | None:
    found = await search(caller, sandbox, reading.Query(ids=[command_id]))
    return found[0] if found else None


async def _store_latest(caller: Caller, sandbox: Sandbox, ids: Sequence[str] | None) -> None:
    """Stores the reports that are still on their way, so that a caller reads what it just ran.

    If the worker does not answer, they arrive over the bus.
    """
    store, worker_id = caller.store, sandbox.worker_id
    if worker_id is None or sandbox.is_lost:
        return
    if not (open_ids := await reading.open_ids(store, sandbox.id, ids)):
        return
    sealed = []
    answers = exchange(caller, sandbox, calls.ReadReports(open_ids), None)
    with suppress(TimeoutError, RequestError, SandboxMoved, WorkerUnreachable):
        async with asyncio.timeout(_WORKER_TIMEOUT_S), aclosing(answers):
            await anext(answers)
            while isinstance(answer := await anext(answers), calls.Chunk):
                sealed.append(answer.data)
    if sealed:
        await writing.store_reports(store, caller.backend.encryption_key, worker_id, sealed)
