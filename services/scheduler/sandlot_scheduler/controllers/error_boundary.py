"""Keeps an error in one resource's step from stopping a pass over all."""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import structlog

from sandlot_shared.store import OUTAGES
from sandlot_shared.store.projections.capacity import Overbooked

log = structlog.get_logger()

T = TypeVar("T")


@contextmanager
def error_boundary(target_id: str) -> Iterator[None]:
    try:
        yield
    except (*OUTAGES, Overbooked):
        raise  # These concern the whole pass.
    except Exception:
        log.exception("passed over a resource", target_id=target_id)


async def all_at_once(steps: Mapping[str, Awaitable[T]]) -> list[T]:
    """Takes the steps of these resources concurrently, so that their appends commit in groups.

    Returns the results of those that succeed. An error that concerns the whole pass is raised only
    when all have ended, since a step that is canceled after its commit would not send its order.
    """
    outcomes, results = await asyncio.gather(*steps.values(), return_exceptions=True), []
    for target_id, outcome in zip(steps, outcomes, strict=True):
        with error_boundary(target_id):
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
    return results
