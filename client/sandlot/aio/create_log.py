"""Follows what a worker builds for a create, at the first use of a template or an image."""

import inspect
from typing import TYPE_CHECKING

from sandlot.aio.commands import OnText
from sandlot.options import OnProgress
from sandlot_shared.protocol.wire import Operation

if TYPE_CHECKING:
    from sandlot.aio.client import AsyncClient

_POLL_S = 2.0


async def follow_create(
    client: "AsyncClient", create: Operation, on_log: OnText, on_progress: OnProgress | None
) -> Operation:
    """Returns the operation once it has ended."""
    shown = 0
    while create.state in ("queued", "running"):
        log = [e async for e in client.events(sandbox_id=create.target_id, type="build.output")]
        for event in log[shown:]:
            await _settle(on_log(event.data["text"]))
        shown = len(log)
        if on_progress and create.progress:
            await _settle(on_progress(create.progress))
        create = await client.operation(create.id, wait_s=_POLL_S)
    return create


async def _settle(result: object) -> None:
    if inspect.isawaitable(result):
        await result
