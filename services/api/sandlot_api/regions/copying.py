"""Copies a snapshot to another region, where a sandbox that never runs takes it in."""

from functools import partial

import msgspec

from sandlot_api import inputs, operations, problems
from sandlot_api.caller import Backend, Caller
from sandlot_api.operations import Intent
from sandlot_shared import telemetry, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import ForeignLayer, Options, Spec, Timers
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.store import snapshots

_TOPIC = "copy"


class _Offer(msgspec.Struct):
    tenant_id: str
    spec: Spec
    foreign: ForeignLayer
    name: str | None
    idempotency_key: str | None
    wait_s: float | None


async def offer(
    caller: Caller, reference: str, body: wire.CopySnapshot, wait_s: float | None, key: str | None
) -> wire.Operation:
    """The operation is the other region's."""
    peers = caller.backend.peers
    holder, snapshot = await snapshots.resolve(caller.store, caller.tenant_id, reference)
    if body.region not in peers.others:
        known = ", ".join(peers.others) or "none"
        raise inputs.invalid("region", f"must be another than the snapshot's; there is {known}")
    spec = Spec(
        template=snapshot.template or holder.spec.template,
        size=holder.spec.size,
        snapshot_id=snapshot.id,
        queue_timeout_s=600,
        timers=Timers(idle_timeout_s=None),
        is_builder=True,
    )
    foreign = ForeignLayer(peers.region, snapshot.layer)
    question = _Offer(caller.tenant_id, spec, foreign, body.name, key, wait_s)
    answer = await peers.ask(body.region, _TOPIC, msgspec.json.encode(question))
    operation, problem = msgspec.json.decode(
        answer, type=tuple[wire.Operation | None, wire.Problem | None]
    )
    if problem:
        raise Refusal(Code(problem.code), problem.detail)
    assert operation is not None
    return operation


def serve(backend: Backend) -> None:
    async def accept(question: bytes) -> bytes:
        offered = msgspec.json.decode(question, type=_Offer)
        caller = Caller(backend, offered.tenant_id)
        claim = caller.claim(offered.idempotency_key, "copy", offered.spec, offered.name)
        try:
            plan = partial(_plan, caller, offered)
            return msgspec.json.encode(
                (await operations.submit_once(caller, plan, offered.wait_s, claim), None)
            )
        except Exception as error:
            return msgspec.json.encode((None, problems.problem_of(error)))

    backend.peers.handlers[_TOPIC] = accept


async def _plan(caller: Caller, offered: _Offer) -> Intent:
    holder_id, create_id = (new_id(k, caller.store.region) for k in (Kind.SANDBOX, Kind.OPERATION))
    naming = operations.command(caller, "snapshot", Options(name=offered.name))
    options, trace = Options(foreign=offered.foreign), telemetry.traceparent()
    create = commands.Create(
        holder_id, caller.tenant_id, offered.spec, create_id, trace, options, naming
    )
    return Intent(holder_id, create)
