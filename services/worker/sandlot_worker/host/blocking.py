"""Steps that a cancellation must not cut in half."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def uninterrupted(step: Awaitable[T]) -> T:
    """Let `step` finish, and only then pass on a cancellation that came meanwhile."""
    future = asyncio.ensure_future(step)
    cancellation: asyncio.CancelledError | None = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        if not future.cancelled():
            future.exception()
        raise cancellation
    return future.result()


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but clean-up after a cancellation never races the thread.

    The result is lost then, so `function` must store what it makes where clean-up finds it.
    """
    return await uninterrupted(asyncio.to_thread(function, *args, **kwargs))
