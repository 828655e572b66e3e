"""Gives a started machine a sandbox's identity, and records that it belongs to that sandbox."""

import structlog

from sandlot_shared.domain.errors import Failed
from sandlot_worker.microvm.machine import Machine
from sandlot_worker.microvm.starter import starting

_CLAIM_TIMEOUT_S = 10

log = structlog.get_logger()


async def claim_running(machine: Machine, sandbox_id: str, instance: str) -> Machine:
    await machine.agent.prepare(sandbox_id)
    machine.claim(sandbox_id, instance)
    return machine


async def claim_pooled(clone: Machine | None, sandbox_id: str, instance: str) -> Machine | None:
    """None if there is no clone or it fails. The caller then restores or boots a machine."""
    if clone is None:
        return None
    try:
        async with starting(clone, _CLAIM_TIMEOUT_S):
            await clone.run_and_prepare(sandbox_id)
            if clone.ended.done():
                raise clone.ended.result()
            clone.claim(sandbox_id, instance)
        return clone
    except Failed as failure:
        log.warning("a clone from the warm pool failed", why=failure.message)
        return None
