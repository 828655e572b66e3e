"""One connection to a worker, which carries one call into a VM."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

from sandlot_api.http.caller import Caller
from sandlot_api.usecases.event_waiters import loss_of
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import calls, link, link_tls
from sandlot_shared.runtime import keys, telemetry
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.state import workers

Answers = AsyncGenerator[calls.Answer, None]
Upload = AsyncIterator[bytes | calls.Entry]

_CONNECT_TIMEOUT_S = 3
# How often to poll for a lost worker, in case the event came just before the call began.
_LOSS_POLL_S = 30


class LinkFailed(RequestError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "the link to the sandbox's worker broke")


class SandboxMoved(Exception):
    """The VM is no longer on this worker. `in_doubt` is whether the call may have reached it."""

    def __init__(self, in_doubt: bool = True) -> None:
        self.in_doubt = in_doubt


class WorkerUnreachable(Exception):
    """No connection could be opened, so the call was not sent."""


def exchange(
    caller: Caller, sandbox: Sandbox, request: calls.Call, upload: Upload | None
) -> Answers:
    """Sends the call, and yields the answers. The first says that the guest accepted it."""
    assert sandbox.worker_id is not None
    until_lost = partial(_until_lost, caller, sandbox)
    return exchange_with(caller, sandbox.worker_id, sandbox.id, request, upload, until_lost)


async def exchange_with(
    caller: Caller,
    worker_id: str,
    vm_id: str,
    request: calls.Call,
    upload: Upload | None,
    until_lost: Callable[[], Awaitable[None]],
) -> Answers:
    """The link is aborted once `until_lost` returns, because a frozen worker never closes it."""
    if (address := await workers.address_of(caller.store, worker_id)) is None:
        raise WorkerUnreachable
    key = keys.worker_key(caller.backend.encryption_key, worker_id)
    connection, sending = await _connect(address, key), None

    async def abort_when_lost() -> None:
        await until_lost()
        connection.abort()

    guard = asyncio.create_task(abort_when_lost())
    try:
        token, trace = keys.link_token(key), telemetry.traceparent()
        await connection.send(link.Opening(token, vm_id, request, trace, link.version_for(request)))
        while True:
            answer = await connection.receive(link.ANSWER)
            if isinstance(answer, calls.Refused):
                raise RequestError(answer.code, answer.message)
            if isinstance(answer, calls.Moved):
                raise SandboxMoved(answer.in_doubt)
            yield answer
            if upload and not sending:
                # Upload while reading, because the guest can refuse in the middle of an upload.
                sending = asyncio.create_task(_send_upload(connection, upload))
    except link.LinkBroken:
        if guard.done():
            raise SandboxMoved from None
        if sending and sending.done() and (refusal := sending.result()):
            raise refusal from None
        raise LinkFailed from None
    finally:
        guard.cancel()
        if sending:
            sending.cancel()
        connection.close()


async def _until_lost(caller: Caller, sandbox: Sandbox) -> None:
    with caller.backend.event_waiters.watch(loss_of(sandbox.id)) as noticed:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(noticed.wait(), _LOSS_POLL_S)
            noticed.clear()
            with suppress(RequestError, *OUTAGES):
                now = await caller.sandbox(sandbox.id)
                if now.is_lost or now.epoch != sandbox.epoch or now.state == "deleted":
                    return


async def _connect(address: str, worker_key: bytes) -> link.Link:
    host, port = link_tls.host_and_port(address)
    tls = link_tls.client_context(worker_key) if address.startswith(link_tls.SCHEME) else None
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            return link.Link(*await asyncio.open_connection(host, port, ssl=tls))
    except OSError:
        raise WorkerUnreachable from None


async def _send_upload(connection: link.Link, upload: Upload) -> RequestError | None:
    """Sends the upload. Returns the error if the uploaded data was invalid."""
    try:
        async for piece in upload:
            if piece:
                await connection.send(
                    piece if isinstance(piece, calls.Entry) else calls.Chunk(piece)
                )
        await connection.send(calls.Done())
    except link.LinkBroken:
        # The reader sees the broken link too, after any error that the worker sent first.
        pass
    except Exception as error:
        # Usually the client has hung up. Without `Done`, the guest keeps the old file.
        connection.close()
        return error if isinstance(error, RequestError) else None
    return None
