"""Sends a call to the worker that holds the sandbox, and follows the sandbox if it moves."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

import msgspec
import tenacity
from msgspec.structs import replace

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client import waking
from sandlot_api.sandbox_client.connection import (
    Answers,
    LinkFailed,
    SandboxMoved,
    Upload,
    WorkerUnreachable,
    exchange,
)
from sandlot_api.sandbox_client.transfer_log import TransferCall, TransferLog
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.domain.sandbox.requests import wrong_state
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.ids import Kind, is_id
from sandlot_shared.runtime.retries import with_retries
from sandlot_shared.store.state import commands
from sandlot_shared.store.state.record import writing

T = TypeVar("T")

# Long enough for a worker to restart, or for the scheduler to record that a VM has ended.
_RETRY_FOR_S = 10
# A suspend interrupts a call too, so give up only after this many interruptions in quick
# succession.
_QUICK_MOVES = 8
_QUICK_S = 0.25
_MAX_LIST_BYTES = 32 * 1024 * 1024


class VmStopped(RequestError):
    def __init__(self) -> None:
        super().__init__(Code.UNAVAILABLE, "the VM stopped during the call")


WHILE_UNREACHABLE = tenacity.AsyncRetrying(
    retry=tenacity.retry_if_exception_type((SandboxMoved, WorkerUnreachable)),
    wait=tenacity.wait_exponential(0.01, max=0.5),
    # Both limits must be reached, because a single try can wait in the worker for a whole suspend.
    stop=tenacity.stop_after_delay(_RETRY_FOR_S) & tenacity.stop_after_attempt(4),
    reraise=True,
)


async def call(
    caller: Caller, reference: str, request: calls.Call, upload: Upload | None = None
) -> Answers:
    """Returns once the guest has accepted the call, with the answers that follow."""
    sandbox = await caller.sandbox(reference)
    if isinstance(request, TransferCall):
        following = await _transfer(caller, sandbox, request, upload)
    else:
        answers = await _open(caller, sandbox, request, upload, wake=True)
        following = _follow(caller, sandbox.id, request, answers)
    # Start the generator, so that closing it also closes the link.
    await anext(following)
    return following


async def send(caller: Caller, reference: str, request: calls.Call) -> None:
    """Makes a call whose only answer is that the guest accepted it."""
    await (await call(caller, reference, request)).aclose()


async def collect(caller: Caller, reference: str, request: calls.Call, kind: type[T]) -> list[T]:
    """Makes a call that lists things, and returns them. The worker limits their number."""
    found: list[T] = []
    size_bytes = 0
    async with aclosing(await call(caller, reference, request)) as answers:
        while isinstance(answer := await anext(answers), kind):
            found.append(answer)
            if (size_bytes := size_bytes + len(msgspec.msgpack.encode(answer))) > _MAX_LIST_BYTES:
                raise RequestError(Code.TOO_LARGE, f"the list is over {_MAX_LIST_BYTES} bytes")
    return found


async def collect_one(caller: Caller, reference: str, request: calls.Call, kind: type[T]) -> T:
    return (await collect(caller, reference, request, kind))[0]


async def upload(
    caller: Caller, reference: str, request: calls.Call, pieces: Upload
) -> calls.FileEnd:
    async with aclosing(await call(caller, reference, request, pieces)) as answers:
        end = await anext(answers)
    assert isinstance(end, calls.FileEnd)
    return end


async def file_chunks(answers: Answers) -> AsyncGenerator[bytes, None]:
    """Yields a file's content.

    An error drops the client's connection, so a partial file is never mistaken for a whole one.
    """
    async with aclosing(answers):
        while isinstance(answer := await anext(answers), calls.Chunk):
            yield answer.data


async def _transfer(
    caller: Caller, sandbox: Sandbox, request: TransferCall, upload: Upload | None
) -> Answers:
    log = TransferLog(caller, sandbox.id, request)
    try:
        answers = await _open(caller, sandbox, request, upload and log.sent(upload), wake=True)
    except BaseException as error:
        log.stop(error)
        raise
    return log.received(_follow(caller, sandbox.id, request, answers))


async def _follow(
    caller: Caller, sandbox_id: str, request: calls.Call, answers: Answers
) -> Answers:
    """Yields the answers.

    If a suspend interrupts a command's output, it resumes once someone else has woken the sandbox.
    """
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
        except SandboxMoved:
            quick_moves = quick_moves + 1 if loop.time() < opened_at + _QUICK_S else 0
        if not isinstance(request, calls.StartCommand | calls.AttachCommand):
            raise VmStopped
        rest = calls.remainder(request, calls.Done())
        try:
            answers = await _open(caller, await caller.sandbox(sandbox_id), rest, None, wake=False)
        except RequestError as refusal:
            # The sandbox has failed or been deleted, or was rolled back to before this output.
            if refusal.code in (Code.WRONG_STATE, Code.NOT_FOUND, Code.INVALID_REQUEST):
                yield calls.Exit("sandbox_lost", None)
                return
            raise
    await answers.aclose()
    raise RequestError(Code.GUEST_ERROR, "the guest's agent keeps breaking off the call")


async def _open(
    caller: Caller,
    loaded: Sandbox,
    request: calls.Call,
    upload: Upload | None,
    *,
    wake: bool,
) -> Answers:
    """Opens the call, with retries.

    A retry looks up the sandbox and its worker again, because a restart changes the worker's port.
    """
    untried = [loaded]

    async def attempt() -> Answers:
        found = untried.pop() if untried else await caller.sandbox(loaded.id)
        try:
            return await enter(found)
        except RequestError as refusal:
            if wake and (end := await _recorded_end(caller, found.id, request, refusal)):
                return _only(end)
            raise

    async def enter(found: Sandbox) -> Answers:
        sandbox = await _ready_for(caller, found, request, wake)
        if isinstance(request, calls.StartCommand) and is_id(request.id, Kind.COMMAND):
            return await _start_once(caller, sandbox, request)
        try:
            return await _accepted(exchange(caller, sandbox, request, upload))
        except RequestError as refusal:
            if refusal.code == Code.WRONG_STATE and not wake:
                # The worker has paused the VM, but the pause is not recorded yet.
                raise SandboxMoved from None
            raise

    try:
        return await with_retries(WHILE_UNREACHABLE, attempt)
    except WorkerUnreachable:
        raise RequestError(Code.UNAVAILABLE, "the sandbox's worker is not answering") from None
    except SandboxMoved:
        raise RequestError(Code.GUEST_ERROR, "the guest's agent cannot be reached") from None


async def _start_once(caller: Caller, sandbox: Sandbox, start: calls.StartCommand) -> Answers:
    """Starts the command at most once.

    If it may have run already in a guest that may have forgotten it, this only attaches to it.
    """
    key = caller.backend.encryption_key
    entry = (
        [await writing.opening(caller.store, key, sandbox, start)] if sandbox.spec.record else []
    )
    if not await commands.claim(caller.store, sandbox, start, caller.key_id, entry):
        if not await commands.find(caller.store, sandbox.id, start.id, start.fingerprint):
            # Another request has just released its claim, so try again.
            raise SandboxMoved
        attach = calls.AttachCommand(start.id, follow=start.attach)
        return await _accepted(exchange(caller, sandbox, attach, None))
    try:
        pinned = replace(start, instance=sandbox.instance)
        return await _accepted(exchange(caller, sandbox, pinned, None))
    except (RequestError, SandboxMoved, WorkerUnreachable) as error:
        if not _may_have_started(error):
            await commands.release(caller.store, sandbox.id, start.id)
        raise


def _may_have_started(error: Exception) -> bool:
    if isinstance(error, RequestError):
        return isinstance(error, LinkFailed) or error.code == Code.GUEST_ERROR
    return isinstance(error, SandboxMoved) and error.in_doubt


async def _recorded_end(
    caller: Caller, sandbox_id: str, request: calls.Call, refusal: RequestError
) -> calls.Exit | None:
    """The command's recorded exit, if the error means that no guest has the command any more."""
    if not isinstance(request, calls.StartCommand | calls.AttachCommand):
        return None
    if refusal.code == Code.WRONG_STATE:
        sandbox = await caller.sandbox(sandbox_id)
        if sandbox.state != "failed":
            return None
    elif refusal.code != Code.NOT_FOUND:
        return None
    fingerprint = request.fingerprint if isinstance(request, calls.StartCommand) else None
    if (recorded := await commands.find(caller.store, sandbox_id, request.id, fingerprint)) is None:
        return None
    return replace(recorded.end or calls.Exit("sandbox_lost", None), truncated=True)


async def _accepted(answers: Answers) -> Answers:
    await anext(answers)
    return answers


async def _only(end: calls.Exit) -> Answers:
    yield end


async def _ready_for(caller: Caller, sandbox: Sandbox, request: calls.Call, wake: bool) -> Sandbox:
    if not isinstance(request, calls.GetMetrics):
        return await waking.until_running(caller, sandbox, wake=wake)
    if sandbox.state != "running":
        raise wrong_state(sandbox)
    return sandbox
