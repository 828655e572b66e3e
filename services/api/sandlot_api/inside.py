"""Carries a call to the worker that holds the sandbox, and follows the sandbox if it moves."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import TypeVar

import msgspec
import tenacity

from sandlot_api import waking
from sandlot_api.caller import Caller
from sandlot_api.notices import loss_of
from sandlot_shared import calls, keys, link, link_tls, telemetry
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.lifecycle.requests import wrong_state
from sandlot_shared.retries import retried
from sandlot_shared.store import OUTAGES, workers

Answers = AsyncGenerator[calls.Answer, None]
Upload = AsyncIterator[bytes | calls.Entry]
T = TypeVar("T")

# Long enough for a worker to restart, or for the record to learn that a VM has ended.
_PATIENCE_S = 10
_CONNECT_TIMEOUT_S = 3
# Suspends count too, so a call is given up only after so many moves in quick succession.
_QUICK_MOVES = 8
_QUICK_S = 0.25
# Besides the notice, which may have come just before the call.
_LOOK_FOR_LOSS_S = 30
_MAX_LIST_BYTES = 32 * 1024 * 1024


class VmStopped(Refusal):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "the VM stopped during the call")


class _Moved(Exception):
    pass


class _Unreachable(Exception):
    pass


_WHILE_OUT_OF_REACH = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type((_Moved, _Unreachable)),
    wait=tenacity.wait_exponential(0.01, max=0.5),
    # Both, since one try can wait at the worker's gate for a whole suspend.
    stop=tenacity.stop_after_delay(_PATIENCE_S) & tenacity.stop_after_attempt(4),
    reraise=True,
)


async def call(
    caller: Caller, reference: str, request: calls.Call, upload: Upload | None = None
) -> Answers:
    """Returns once the guest has accepted the call, with the answers that follow."""
    sandbox_id, answers = await _open(caller, reference, request, upload, wake=True)
    following = _follow(caller, sandbox_id, request, answers)
    await anext(following)  # Begun, so that closing it closes the link.
    return following


async def do(caller: Caller, reference: str, request: calls.Call) -> None:
    """For a call that has no answer but its acceptance."""
    await (await call(caller, reference, request)).aclose()


async def collect(caller: Caller, reference: str, request: calls.Call, kind: type[T]) -> list[T]:
    """For a call that lists things. The worker has bounded how many."""
    found: list[T] = []
    size_bytes = 0
    async with aclosing(await call(caller, reference, request)) as answers:
        while isinstance(answer := await anext(answers), kind):
            found.append(answer)
            if (size_bytes := size_bytes + len(msgspec.msgpack.encode(answer))) > _MAX_LIST_BYTES:
                raise Refusal(Code.TOO_LARGE, f"the list is over {_MAX_LIST_BYTES} bytes")
    return found


async def one(caller: Caller, reference: str, request: calls.Call, kind: type[T]) -> T:
    return (await collect(caller, reference, request, kind))[0]


async def upload(
    caller: Caller, reference: str, request: calls.Call, pieces: Upload
) -> calls.FileEnd:
    async with aclosing(await call(caller, reference, request, pieces)) as answers:
        end = await anext(answers)
    assert isinstance(end, calls.FileEnd)
    return end


async def content(answers: Answers) -> AsyncGenerator[bytes, None]:
    """Of a file. An error here drops the connection, so that a part never passes for the whole."""
    async with aclosing(answers):
        while isinstance(answer := await anext(answers), calls.Chunk):
            yield answer.data


async def _follow(
    caller: Caller, sandbox_id: str, request: calls.Call, answers: Answers
) -> Answers:
    """A command's answers go on after a suspend, once someone else has woken the sandbox."""
    loop, quick_moves = asyncio.get_running_loop(), 0
    opening: calls.Done | None = calls.Done()
    while quick_moves < _QUICK_MOVES:
        opened_at = loop.time()
        try:
            async with aclosing(answers):
                if opening:
                    yield opening
                    opening = None
                async for answer in answers:
                    yield answer
                    if isinstance(request, calls.StartCommand | calls.AttachCommand):
                        request = calls.remainder(request, answer)
        except _Moved:
            quick_moves = quick_moves + 1 if loop.time() < opened_at + _QUICK_S else 0
        if not isinstance(request, calls.StartCommand | calls.AttachCommand):
            raise VmStopped
        rest = calls.remainder(request, calls.Done())
        try:
            _, answers = await _open(caller, sandbox_id, rest, None, wake=False)
        except Refusal as refusal:
            # It has failed or is deleted, or a rollback has gone to before this output.
            if refusal.code in (Code.WRONG_STATE, Code.NOT_FOUND, Code.INVALID_REQUEST):
                yield calls.Exit("sandbox_lost", None)
                return
            raise
    await answers.aclose()
    raise Refusal(Code.GUEST_ERROR, "the guest's agent keeps breaking off the call")


async def _open(
    caller: Caller,
    reference: str,
    request: calls.Call,
    upload: Upload | None,
    *,
    wake: bool,
) -> tuple[str, Answers]:
    """Looks the sandbox and its worker up at each try: a restart changes the worker's port."""

    async def attempt() -> tuple[str, Answers]:
        nonlocal reference
        found, address = await caller.first_look(reference)
        reference = found.id
        sandbox = await _ready_for(caller, found, request, wake)
        # After a wait, it may be on another worker.
        answers = _exchange(caller, sandbox, address if sandbox is found else None, request, upload)
        try:
            await anext(answers)
        except Refusal as refusal:
            if refusal.code == Code.WRONG_STATE and not wake:
                raise _Moved from None  # A pause that the record has yet to show.
            raise
        return reference, answers

    try:
        return await retried(_WHILE_OUT_OF_REACH, attempt)
    except _Unreachable:
        raise Refusal(Code.UNAVAILABLE, "the sandbox's worker is not answering") from None
    except _Moved:
        raise Refusal(Code.GUEST_ERROR, "the guest's agent cannot be reached") from None


async def _ready_for(caller: Caller, sandbox: Sandbox, request: calls.Call, wake: bool) -> Sandbox:
    if isinstance(request, calls.UploadForBuild):
        return await waking.until_placed(caller, sandbox)
    if not isinstance(request, calls.Measure):
        return await waking.until_running(caller, sandbox, wake=wake)
    if sandbox.state != "running":
        raise wrong_state(sandbox)
    return sandbox


async def _exchange(
    caller: Caller,
    sandbox: Sandbox,
    address: str | None,
    request: calls.Call,
    upload: Upload | None,
) -> Answers:
    assert sandbox.worker_id is not None
    address = address or await workers.address_of(caller.store, sandbox.worker_id)
    key = keys.worker_key(caller.backend.encryption_key, sandbox.worker_id)
    connection, sending = await _connect(address, key), None
    guard = asyncio.create_task(_cut_once_lost(caller, sandbox, connection))
    try:
        token, trace = keys.link_token(key), telemetry.traceparent()
        await connection.send(link.Opening(token, sandbox.id, request, trace))
        while True:
            answer = await connection.receive(link.ANSWER)
            if isinstance(answer, calls.Refused):
                raise Refusal(answer.code, answer.message)
            if isinstance(answer, calls.Moved):
                raise _Moved
            yield answer
            if upload and not sending:
                # Beside the reading, since the guest can refuse in the middle of an upload.
                sending = asyncio.create_task(_send(connection, upload))
    except link.LinkBroken:
        if guard.done():
            raise _Moved from None
        if sending and sending.done() and (refusal := sending.result()):
            raise refusal from None
        raise Refusal(Code.UNAVAILABLE, "the link to the sandbox's worker broke") from None
    finally:
        guard.cancel()
        if sending:
            sending.cancel()
        connection.close()


async def _cut_once_lost(caller: Caller, sandbox: Sandbox, connection: link.Link) -> None:
    """A worker that is frozen or cut off closes no connection."""
    with caller.backend.notices.watch(loss_of(sandbox.id)) as noticed:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(noticed.wait(), _LOOK_FOR_LOSS_S)
            noticed.clear()
            with suppress(*OUTAGES):
                now = await caller.sandbox(sandbox.id)
                if now.is_lost or now.epoch != sandbox.epoch or now.state == "deleted":
                    connection.abort()
                    return


async def _connect(address: str, worker_key: bytes) -> link.Link:
    host, port = link_tls.host_and_port(address)
    tls = link_tls.client_context(worker_key) if address.startswith(link_tls.SCHEME) else None
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            return link.Link(*await asyncio.open_connection(host, port, ssl=tls))
    except OSError:
        raise _Unreachable from None


async def _send(connection: link.Link, upload: Upload) -> Refusal | None:
    """Returns what was wrong with the upload, if anything."""
    try:
        async for piece in upload:
            if piece:
                await connection.send(
                    piece if isinstance(piece, calls.Entry) else calls.Chunk(piece)
                )
        await connection.send(calls.Done())
    except link.LinkBroken:
        pass  # The reader meets it too, after any refusal that came first.
    except Exception as error:
        # Most often the client has gone. Without `Done` the guest keeps the old file.
        connection.close()
        return error if isinstance(error, Refusal) else None
    return None
