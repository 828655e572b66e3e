"""Deadlines that do not run while the VM is paused."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandlot_shared.errors import Code, Refusal


class Deadlines:
    def __init__(self) -> None:
        self._allowances_s: dict[asyncio.Timeout, float] = {}
        self._suspended = False

    @asynccontextmanager
    async def within(self, allowance_s: float | None) -> AsyncIterator[None]:
        if allowance_s is None:
            yield
            return
        timeout = asyncio.timeout(None if self._suspended else allowance_s)
        try:
            async with timeout:
                self._allowances_s[timeout] = allowance_s
                try:
                    yield
                finally:
                    del self._allowances_s[timeout]
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"the sandbox's agent did not answer within {allowance_s:g} s"
            raise Refusal(Code.GUEST_ERROR, message) from None

    def suspend(self) -> None:
        self._suspended = True
        for timeout in self._allowances_s:
            if not timeout.expired():
                timeout.reschedule(None)

    def resume(self) -> None:
        """Each wait gets its whole allowance again."""
        if not self._suspended:
            return
        self._suspended = False
        for timeout, allowance_s in self._allowances_s.items():
            if not timeout.expired():
                timeout.reschedule(asyncio.get_running_loop().time() + allowance_s)
