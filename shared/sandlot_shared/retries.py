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


async def retried(policy: tenacity.AsyncRetrying, step: Callable[[], Awaitable[T]]) -> T:
    """The policy begins at the first failure: starting it costs as much as a query."""
    try:
        return await step()
    except Exception as error:
        failures = [error]

    async def again() -> T:
        if failures:
            raise failures.pop()
        return await step()

    return await policy.copy()(again)


async def persist(name: str, step: Callable[[], Awaitable[None]]) -> None:
    """Try `step` until it succeeds: a service waits out any outage of those that it needs."""
    await retried(_for_ever(name), step)


@cache
def _for_ever(name: str) -> tenacity.AsyncRetrying:
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Exception),
        wait=tenacity.wait_exponential(0.05, max=2),
        before_sleep=log_retry(f"{name} failed"),
    )


class Routine:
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
            # Cleared first: a nudge during the step may be for something that the step missed.
            self._nudged.clear()
            await persist(self._name, self._step)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._period_s):
                    await self._nudged.wait()
