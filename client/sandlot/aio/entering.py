"""Lets `async with AsyncSandbox.create()` work as well as `await AsyncSandbox.create()`."""

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

T = TypeVar("T", bound=AbstractAsyncContextManager[Any, None])


class Entering(Coroutine[Any, Any, T]):
    """A full coroutine, so that `asyncio.create_task` and `asyncio.run` take it too."""

    def __init__(self, making: Coroutine[Any, Any, T]) -> None:
        self._making = making

    def __await__(self) -> Generator[Any, None, T]:
        return self._making.__await__()

    def send(self, value: Any) -> Any:
        return self._making.send(value)

    def throw(self, *error: Any) -> Any:
        return self._making.throw(*error)

    def close(self) -> None:
        self._making.close()

    async def __aenter__(self) -> T:
        self._made = await self._making
        await self._made.__aenter__()
        return self._made

    async def __aexit__(self, *error: Any) -> None:
        await self._made.__aexit__(*error)
