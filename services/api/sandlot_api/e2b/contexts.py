"""Sends a build its context in the background, after the build's request has been answered."""

import stat
from collections.abc import AsyncIterator
from functools import partial

import structlog
from msgspec.structs import replace

from sandlot_api import sandbox_client
from sandlot_api.e2b.compression import gunzipped_if_so
from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client import archives, build_uploads
from sandlot_shared.protocol import calls, wire
from sandlot_shared.runtime import tar
from sandlot_shared.runtime.background import Background
from sandlot_shared.store import Store
from sandlot_shared.store.state import staging

log = structlog.get_logger()

_sending = Background()

# An upload does not name its build, whose disk may be larger than the default. So it may expand to
# the default disk's size plus this multiple of its own.
_USUAL_RATIO = 20


def send_later(caller: Caller, operation_id: str, members: sandbox_client.Answers) -> None:
    """If this process ends first, the build fails because its upload never arrives."""
    _sending.start(_send(caller, operation_id, members))


async def check_archive(store: Store, staged_id: int) -> None:
    max_bytes = await _max_bytes(store, staged_id)
    open_body = partial(_expanded, store, staged_id, max_bytes)
    await archives.check(open_body, max_bytes=max_bytes, max_members=tar.MAX_CONTEXT_MEMBERS)


async def merged(store: Store, staged_ids: dict[int, int]) -> sandbox_client.Answers:
    """Joins the staged archives into one context, each in a folder named for its step."""
    entries = 0
    for number, staged_id in staged_ids.items():
        folder = b"%d/" % number
        body = _expanded(store, staged_id, await _max_bytes(store, staged_id))
        async for piece in archives.unpack(body):
            if isinstance(piece, bytes):
                yield calls.Chunk(piece)
            elif entries > tar.MAX_CONTEXT_MEMBERS:
                # We have sent one entry too many, so the worker will fail the build and say why.
                yield calls.Done()
                return
            else:
                entries += 1
                is_hard_link = piece.target and stat.S_ISREG(piece.mode)
                target = folder + piece.target if is_hard_link else piece.target
                yield replace(piece, name=folder + piece.name, target=target)
    yield calls.Done()


async def _max_bytes(store: Store, staged_id: int) -> int:
    return wire.DEFAULT_DISK_MIB * 1024**2 + _USUAL_RATIO * await staging.size_of(store, staged_id)


def _expanded(store: Store, staged_id: int, max_bytes: int) -> AsyncIterator[bytes]:
    return gunzipped_if_so(staging.read(store, staged_id), max_bytes)


async def _send(caller: Caller, operation_id: str, members: sandbox_client.Answers) -> None:
    try:
        await build_uploads.upload(caller, operation_id, archives.pack(members))
    except Exception as error:
        log.warning("a build did not get its context", operation_id=operation_id, error=repr(error))
