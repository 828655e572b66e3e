"""Checks a request for a move or a replica, and waits for the end of a move."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from msgspec import UnsetType
from msgspec.structs import replace

from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller
from sandlot_api.regions import admission
from sandlot_api.regions.ownership import AWAIT_WAKE
from sandlot_api.usecases import operations
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import MoveOptions, Reason
from sandlot_shared.domain.sandbox import commands, moves
from sandlot_shared.domain.sandbox.requests import check_state
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.store.config import confinement


async def plan(caller: Caller, reference: str, region: str, reason: Reason = "caller") -> Intent:
    """The other region is asked first, so that a move that cannot succeed suspends nothing."""
    backend, sandbox = caller.backend, await caller.sandbox(reference)
    options = MoveOptions(region=region, reason=reason)
    if region != caller.store.region:
        await _check_region(caller, "region", region)
        check_state(sandbox, "move", options)
        if region in backend.fence.lost:
            raise RequestError(Code.WRONG_STATE, f"the region {region} is declared lost")
        original = replace(
            moves.original_of(sandbox),
            spec=replace(sandbox.spec, metadata={}, env_names=()),
            is_moving=True,
            is_rescue=reason == "drain",
            wakes=sandbox.state in ("creating", "running"),
        )
        if sandbox.state != "suspended":
            original = replace(original, layer=None)
        await backend.config_sync.push(region, sandbox.tenant_id)  # Its secrets, for one.
        question = sandbox.tenant_id, sandbox.id, original
        await admission.PREFLIGHT.ask(backend.peers, region, question)
    operation_id = operations.new_operation_id(caller)
    return Intent(
        sandbox.id, commands.Request("move", operation_id, telemetry.traceparent(), options)
    )


async def check_replica_region(caller: Caller, region: str | UnsetType | None) -> None:
    if isinstance(region, str):
        await _check_region(caller, "replica_region", region)


async def _check_region(caller: Caller, field: str, region: str) -> None:
    if region not in (others := caller.backend.peers.others):
        known = ", ".join(others) or "none"
        raise inputs.invalid(field, f"must be another than the sandbox's; there is {known}")
    await confinement.require(caller.store, caller.tenant_id, region)


async def until_woken(
    caller: Caller, waiting: Awaitable[wire.Operation], wait_s: float | None
) -> wire.Operation:
    """If the operation is a move that has succeeded, waits the rest of `wait_s` for its arrival."""
    deadline = asyncio.get_running_loop().time() + (wait_s or 0)
    operation = await waiting
    if wait_s and operation.kind == "move" and (result := operation.result):
        question = caller.tenant_id, operation.target_id, result.get("wake_id")
        with suppress(TimeoutError, RequestError):
            async with caller.request.while_connected(), asyncio.timeout_at(deadline):
                await AWAIT_WAKE.ask(caller.backend.peers, result["region"], question)
    return operation
