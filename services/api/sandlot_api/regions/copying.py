"""Copies a snapshot to another region, where the copy is an operation on a new snapshot."""

from functools import partial

import msgspec

from sandlot_api.http import inputs, problems
from sandlot_api.http.caller import Backend, Caller
from sandlot_api.regions import admission
from sandlot_api.usecases import operations
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import CopyOptions, ForeignLayer, Layer
from sandlot_shared.domain.snapshot.commands import Copy
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import keys, telemetry
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import confinement, data_keys
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import clear_layers, variables

_TOPIC = "copy"


class _Offer(msgspec.Struct):
    tenant_id: str
    options: CopyOptions
    idempotency_key: str | None
    wait_s: float | None
    source: dict[str, str] = {}
    """As `source_keys` gives them. They never go into the log."""
    key_id: str | None = None


async def offer(
    caller: Caller, reference: str, body: wire.CopySnapshot, wait_s: float | None, key: str | None
) -> wire.Operation:
    """The operation is the other region's."""
    peers = caller.backend.peers
    snapshot = await snapshots.resolve(caller.store, caller.tenant_id, reference)
    if body.region not in peers.others:
        known = ", ".join(peers.others) or "none"
        raise inputs.invalid("region", f"must be another than the snapshot's; there is {known}")
    await confinement.require(caller.store, caller.tenant_id, body.region)
    options = CopyOptions(
        foreign=ForeignLayer(peers.region, snapshot.layer),
        size=snapshot.size,
        made_from=snapshot.template or snapshot.made_from,
        name=body.name,
    )
    source = await source_keys(caller.backend, caller.tenant_id, snapshot.layer)
    question = _Offer(caller.tenant_id, options, key, wait_s, source, caller.key_id)
    async with caller.request.while_connected():
        answer = await peers.ask(body.region, _TOPIC, msgspec.json.encode(question))
    operation, problem = msgspec.json.decode(
        answer, type=tuple[wire.Operation | None, wire.Problem | None]
    )
    if problem:
        raise RequestError(Code(problem.code), problem.detail)
    assert operation is not None
    return operation


async def source_keys(backend: Backend, tenant_id: str, layer: Layer) -> dict[str, str]:
    """Regions share no data keys, so the other gets only those of this layer and its volumes."""
    data_key = await data_keys.ensure(backend.store, backend.encryption_key, tenant_id)
    named = {"key": layer.id} | {
        each.layer.id: each.layer.id for each in layer.volumes if each.layer
    }
    source = {name: keys.layer_key(data_key, layer_id).hex() for name, layer_id in named.items()}
    if await clear_layers.among(backend.store, [layer.id]):
        source["may_be_clear"] = "true"
    return source


def serve(backend: Backend) -> None:
    async def accept(question: bytes) -> bytes:
        offered = msgspec.json.decode(question, type=_Offer)
        caller = Caller(backend, offered.tenant_id, key_id=offered.key_id)
        claim = caller.claim(offered.idempotency_key, "copy", offered.options)
        try:
            plan = partial(_plan, caller, offered)
            return msgspec.json.encode(
                (await operations.submit_once(caller, plan, offered.wait_s, claim), None)
            )
        except Exception as error:
            return msgspec.json.encode((None, problems.problem_of(error)))

    backend.peers.handlers[_TOPIC] = accept


async def _plan(caller: Caller, offered: _Offer) -> Intent:
    await admission.require_tenant(caller.store, caller.tenant_id)
    return copy_intent(caller, offered.options, offered.source)


def copy_intent(caller: Caller, options: CopyOptions, source: dict[str, str]) -> Intent:
    snapshot_id = new_id(Kind.SNAPSHOT, caller.store.region)
    operation_id, trace = operations.new_operation_id(caller), telemetry.traceparent()
    copy = Copy(snapshot_id, caller.tenant_id, operation_id, trace, options)
    sealed = variables.save(caller.backend.encryption_key, operation_id, source)
    return Intent(snapshot_id, copy, is_new=True, alongside=sealed)
