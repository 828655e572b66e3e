"""Lets `async with AsyncSandbox.create()` work as well as `await AsyncSandbox.create()`."""

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

T = TypeVar("T", bound=AbstractAsyncContextManager[Any, None])


class AwaitableContext(Coroutine[Any, Any, T]):
    """A full coroutine, so that `asyncio.create_task` and `asyncio.run` take it too."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._value = await self._coroutine
        await self._value.__aenter__()
        return self._value

    async def __aexit__(self, *error: Any) -> None:
        await self._value.__aexit__(*error)
