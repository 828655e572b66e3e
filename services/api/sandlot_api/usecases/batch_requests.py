"""Checks a batch as one create, and turns it into the command that is to be recorded."""

import asyncio
import time
from collections.abc import Mapping

from msgspec.structs import replace

from sandlot_api.http.caller import Caller
from sandlot_api.http.inputs import invalid
from sandlot_api.usecases import sandbox_requests, volume_requests
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.batch import Start
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import BatchOptions
from sandlot_shared.domain.id_kinds import Kind, sibling_id
from sandlot_shared.domain.sandbox.commands import Create
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import new_id
from sandlot_shared.store.projections import batches
from sandlot_shared.store.state import variables

_CREATED_WITHIN_S = 20
_POLL_S = 0.1


async def create(caller: Caller, body: wire.CreateBatch) -> Intent:
    if body.name is not None:
        raise invalid("name", "belongs to one sandbox; mark those of a batch with metadata")
    if body.count > 1 and not all(each.read_only for each in body.volumes):
        raise invalid("volumes", "a volume has one writer, so a batch must mount it read_only")
    if (limit := caller.store.queue_limit) is not None and body.count > limit:
        why = f"a tenant may have {limit} sandboxes waiting for a worker, so send several batches"
        raise RequestError(Code.UNSATISFIABLE, f"count: {why}")
    one = await sandbox_requests.create(caller, body)
    model, region = one.command, caller.store.region
    assert isinstance(model, Create)
    options = BatchOptions(
        children=tuple(new_id(Kind.SANDBOX, region) for _ in range(body.count)),
        child_spec=model.spec,
        create=replace(model.options, reason="batch"),
    )
    copies = [each for each in model.spec.volumes if each.is_copy]
    operation_id, batch_id = model.operation_id, sibling_id(Kind.BATCH, model.operation_id)
    return Intent(
        batch_id,
        Start(batch_id, caller.tenant_id, operation_id, model.traceparent, options),
        is_new=True,
        guards=[*one.guards, *volume_requests.room_for_copies(caller, copies, body.count)],
        alongside=variables.save(caller.backend.encryption_key, operation_id, body.env),
    )


async def until_created(caller: Caller, metadata: Mapping[str, str]) -> None:
    """Waits until a search for this metadata finds every sandbox of the batches accepted so far."""
    children = await batches.children_with(caller.store, caller.tenant_id, metadata)
    deadline = time.monotonic() + _CREATED_WITHIN_S
    while children and await batches.has_yet_to_create(caller.store, children):
        if time.monotonic() > deadline:
            why = "a batch with this metadata is still creating sandboxes; try again, or cancel it"
            raise RequestError(Code.UNAVAILABLE, why)
        await asyncio.sleep(_POLL_S)
