"""Runs the SDK's coroutines synchronously.

Over `BlockingTransport` they never suspend, so one `send` runs them to the end. That needs no event
loop, and does not disturb one that is running.
"""

from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, TypeVar, cast

T = TypeVar("T")


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    coroutine.close()
    raise TypeError("a callback of the blocking SDK awaited something; use AsyncSandbox")


def iterate_sync(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                item = run_sync(items.asend(None))
            except StopAsyncIteration:
                return
            yield item
    finally:
        run_sync(items.aclose())
