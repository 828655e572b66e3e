"""Runs coroutines that never suspend. That needs no event loop, and disturbs none that runs."""

from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, TypeVar, cast

T = TypeVar("T")


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    coroutine.close()
    raise TypeError("a callback of the blocking SDK awaited something; use AsyncSandbox")


def drive_each(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                item = drive(items.asend(None))
            except StopAsyncIteration:
                return
            yield item
    finally:
        drive(items.aclose())
