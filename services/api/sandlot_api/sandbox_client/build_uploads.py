"""Carries a build's archive to the worker that runs the build."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from sandlot_api.http.caller import Caller
from sandlot_api.sandbox_client.client import WHILE_UNREACHABLE
from sandlot_api.sandbox_client.connection import (
    SandboxMoved,
    Upload,
    WorkerUnreachable,
    exchange_with,
)
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.template.state import BuildVm, Template, options_of, vm_id_of
from sandlot_shared.protocol import calls
from sandlot_shared.runtime.retries import with_retries
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.projections import operations
from sandlot_shared.store.projections.templates import TEMPLATES

# In case the database was away when the event came.
_POLL_S = 5


async def upload(caller: Caller, operation_id: str, archive: Upload) -> None:
    """Waits for as long as the build is queued."""
    operation = await operations.load(caller.store, caller.tenant_id, operation_id)
    if operation.kind != "build":
        raise _takes_no_upload(operation_id)
    template_id = operation.target_id

    async def attempt() -> None:
        template = await _until(
            caller, template_id, lambda each: not _is_queued(each, operation_id)
        )
        vm = _vm_that_waits(template, operation_id)

        async def until_lost() -> None:
            await _until(caller, template_id, lambda each: not each.pending(operation_id))

        call = calls.UploadForBuild()
        answers = exchange_with(caller, vm.worker_id, vm.id, call, archive, until_lost)
        async with aclosing(answers):
            await anext(answers)
            try:
                await anext(answers)
            except SandboxMoved:  # A part of the archive is spent, so there is no second try.
                raise _no_longer_waits() from None

    try:
        await with_retries(WHILE_UNREACHABLE, attempt)
    except (WorkerUnreachable, SandboxMoved):
        raise RequestError(Code.UNAVAILABLE, "the build's worker is not answering") from None


def _is_queued(template: Template, operation_id: str) -> bool:
    if (build := template.pending(operation_id)) is None:
        return False
    recipe = options_of(build).recipe
    if not (recipe and recipe.upload):
        raise _takes_no_upload(operation_id)
    return build.started_at is None


def _vm_that_waits(template: Template, operation_id: str) -> BuildVm:
    vm, active = template.running_vm, template.active
    if vm and active and vm.id == vm_id_of(operation_id) and active.stage in ("worker", "fetch"):
        return vm
    raise _no_longer_waits()


async def _until(caller: Caller, template_id: str, holds: Callable[[Template], bool]) -> Template:
    with caller.backend.event_waiters.watch(template_id) as changed:
        while True:
            changed.clear()
            with suppress(*OUTAGES):
                template = await TEMPLATES.load(caller.store, template_id)
                if template and holds(template):
                    return template
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _POLL_S)


def _takes_no_upload(operation_id: str) -> RequestError:
    return RequestError(Code.WRONG_STATE, f"{operation_id} is no build that takes an upload")


def _no_longer_waits() -> RequestError:
    return RequestError(Code.WRONG_STATE, "the build no longer waits for an upload")
