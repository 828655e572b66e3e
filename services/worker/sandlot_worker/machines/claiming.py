"""Makes a started machine a sandbox's."""

from collections.abc import Awaitable

import structlog

from sandlot_shared.errors import Failed
from sandlot_worker.machines.machine import Machine
from sandlot_worker.machines.starter import starting

_CLAIM_TIMEOUT_S = 10

log = structlog.get_logger()


async def hand_over(machine: Machine, sandbox_id: str, instance: str) -> Machine:
    await machine.agent.prepare(sandbox_id)
    machine.claim(sandbox_id, instance)
    return machine


async def from_pool(
    clone: Machine | None, sandbox_id: str, instance: str, waking: Awaitable[None] | None = None
) -> Machine | None:
    """A clone that fails is destroyed, and the caller takes a slower way.

    `waking` is its `run_and_prepare`, if that has begun already.
    """
    if clone is None:
        return None
    try:
        async with starting(clone, _CLAIM_TIMEOUT_S):
            await (waking or clone.run_and_prepare(sandbox_id))
            if clone.ended.done():
                raise clone.ended.result()
            clone.claim(sandbox_id, instance)
        return clone
    except Failed as failure:
        log.warning("a clone from the warm pool failed", why=failure.message)
        return None
