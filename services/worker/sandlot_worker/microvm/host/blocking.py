"""Helpers for steps that a cancellation must not interrupt halfway."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def uninterrupted(step: Awaitable[T]) -> T:
    """Lets `step` finish, and only then raises a cancellation that arrived meanwhile."""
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
    """Like `asyncio.to_thread`, but a cancellation waits for the thread to finish.

    So clean-up never races the thread. The result is lost in that case, so `function` must store
    what it creates where the clean-up can find it.
    """
    return await uninterrupted(asyncio.to_thread(function, *args, **kwargs))
