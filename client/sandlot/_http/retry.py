"""When to try again, and for how long."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception

from sandlot.errors import ApiError, ConnectionFailedError, SandlotError

T = TypeVar("T")

_SHORTEST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0


class RetryWindow:
    """Retries until failures have gone on for `limit_s()`.

    The clock starts at the first failure, not at the first attempt: a call may rightly have
    waited an hour before its connection broke.
    """

    def __init__(
        self, limit_s: Callable[[], float], sleep: Callable[[float], Awaitable[None]]
    ) -> None:
        self._limit_s = limit_s
        self._sleep = sleep
        self._first_failure_at: float | None = None

    async def retry(
        self, attempt: Callable[[], Awaitable[T]], can_repeat: Callable[[], bool] = lambda: True
    ) -> T:
        try:
            return await attempt()
        except SandlotError as error:
            failures = [error]

        async def again() -> T:
            if failures:
                raise failures.pop()
            return await attempt()

        # Tenacity is set up only after a failure, because that costs a tenth of a quick call's
        # time. The services have a helper for this, but the SDK may not import their code.
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: _is_transient(error) and can_repeat()),
            stop=self._is_too_long,
            wait=self._pause_s,
            sleep=self._sleep,
            reraise=True,
        )
        return await retrying(again)

    def end(self) -> None:
        self._first_failure_at = None

    def _elapsed_s(self) -> float:
        now = time.monotonic()
        if self._first_failure_at is None:
            self._first_failure_at = now
        return now - self._first_failure_at

    def _is_too_long(self, _: RetryCallState) -> bool:
        return self._elapsed_s() >= self._limit_s()

    def _pause_s(self, _: RetryCallState) -> float:
        pause_s = min(max(self._elapsed_s() / 2, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        return pause_s * random.uniform(0.5, 1)


def is_outage(error: BaseException) -> bool:
    if isinstance(error, ApiError):
        # A 502 or 504 without one of our codes comes from a load balancer while the API restarts.
        return error.status == 503 or error.code in ("http_502", "http_504")
    return isinstance(error, ConnectionFailedError)


def _is_transient(error: BaseException) -> bool:
    return is_outage(error) or (isinstance(error, ApiError) and error.code == "rate_limited")
