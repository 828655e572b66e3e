"""Sends a build its context, after the request that began the build has been answered."""

import stat
from collections.abc import AsyncIterator

import structlog
from msgspec.structs import replace

from sandlot_api import archives, inside
from sandlot_api.caller import Caller
from sandlot_api.e2b.compression import gunzipped_if_so
from sandlot_shared import calls
from sandlot_shared.background import Background
from sandlot_shared.store import Store, staging

log = structlog.get_logger()

_sending = Background()


def send_later(caller: Caller, builder_id: str, members: inside.Answers) -> None:
    """If this process ends first, the build fails for want of its upload."""
    _sending.start(_send(caller, builder_id, members))


async def check_archive(store: Store, staged_id: int) -> None:
    async for _ in _unpacked(store, staged_id):
        pass


async def merged(store: Store, staged_ids: dict[int, int]) -> inside.Answers:
    """Each archive in a folder that has its step's number."""
    for number, staged_id in staged_ids.items():
        folder = b"%d/" % number
        async for piece in _unpacked(store, staged_id):
            if isinstance(piece, bytes):
                yield calls.Chunk(piece)
            else:
                is_hard_link = piece.target and stat.S_ISREG(piece.mode)
                target = folder + piece.target if is_hard_link else piece.target
                yield replace(piece, name=folder + piece.name, target=target)
    yield calls.Done()


def _unpacked(store: Store, staged_id: int) -> AsyncIterator[archives.Piece]:
    return archives.unpack(gunzipped_if_so(staging.read(store, staged_id)))


async def _send(caller: Caller, builder_id: str, members: inside.Answers) -> None:
    try:
        await inside.upload(caller, builder_id, calls.UploadForBuild(), archives.pack(members))
    except Exception as error:
        log.warning("a build did not get its context", sandbox_id=builder_id, error=repr(error))
