"""Retry policies that the services share."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

import structlog
import tenacity

log = structlog.get_logger()

T = TypeVar("T")


def log_retry(message: str) -> Callable[[tenacity.RetryCallState], None]:
    def before_sleep(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        log.warning(message, attempt=state.attempt_number, error=repr(error))

    return before_sleep


async def with_retries(policy: tenacity.AsyncRetrying, step: Callable[[], Awaitable[T]]) -> T:
    """Runs `step` under the retry policy.

    The first try bypasses tenacity, whose setup costs as much as a database query.
    """
    try:
        return await step()
    except Exception as error:
        failures = [error]

    async def again() -> T:
        if failures:
            raise failures.pop()
        return await step()

    return await policy.copy()(again)


async def retry_forever(name: str, step: Callable[[], Awaitable[None]]) -> None:
    """Tries `step` until it succeeds, so that a service outlasts any outage of a dependency."""
    await with_retries(_forever_policy(name), step)


@cache
def _forever_policy(name: str) -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Exception),
        wait=tenacity.wait_exponential(0.05, max=2),
        before_sleep=log_retry(f"{name} failed"),
    )


class PeriodicTask:
    """Runs a step whenever it is nudged, and every `period_s` in case a nudge was lost."""

    def __init__(self, name: str, step: Callable[[], Awaitable[None]], period_s: float) -> None:
        self._name = name
        self._step = step
        self._period_s = period_s
        self._nudged = asyncio.Event()

    def nudge(self) -> None:
        self._nudged.set()

    async def run(self) -> None:
        while True:
            # Clear first, because a nudge during the step may be for work that the step missed.
            self._nudged.clear()
            await retry_forever(self._name, self._step)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._period_s):
                    await self._nudged.wait()
