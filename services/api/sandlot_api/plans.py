"""Turns a checked request into what is to be recorded."""

from functools import partial

from sandlot_api import inputs, operations, origins, policies, specs
from sandlot_api.caller import Caller
from sandlot_api.operations import Intent
from sandlot_shared import telemetry, wire
from sandlot_shared.events import Options
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.store import layers, streams, variables


async def create(caller: Caller, body: wire.CreateSandbox) -> Intent:
    region = caller.store.region
    inputs.check_env(body.env)
    if body.region not in (None, region):
        known = ", ".join([region, *caller.backend.peers.others])
        raise inputs.invalid("region", f"there is none called {body.region}; there is {known}")
    sandbox_id, operation_id = new_id(Kind.SANDBOX, region), new_id(Kind.OPERATION, region)
    companions: list[streams.Companion] = []
    origin = await origins.choose(caller, body, await policies.checked(caller, body.network))
    spec, options = origin.spec, origin.options
    if options.origin:
        companions.append(
            partial(layers.borrow, lender_id=origin.lender_id, layer_id=options.origin.id)
        )
    if body.env:
        key = caller.backend.encryption_key
        companions.append(partial(variables.save_env, key=key, holder=sandbox_id, env=body.env))
    trace = telemetry.traceparent()
    command = commands.Create(sandbox_id, caller.tenant_id, spec, operation_id, trace, options)
    return Intent(sandbox_id, command, companions)


async def fork(caller: Caller, sandbox: str, body: wire.ForkSandbox) -> Intent:
    parent, key = await caller.sandbox(sandbox), caller.backend.encryption_key
    env = await variables.load_env(caller.store, key, parent.id) | body.env
    inputs.check_env(env)
    children = tuple(new_id(Kind.SANDBOX, caller.store.region) for _ in range(body.count))
    network = await policies.checked(caller, body.network) if body.network else None
    spec = specs.for_children(body, parent, env, network)
    options = Options(children=children, child_spec=spec)
    command = operations.command(caller, "fork", options)
    save_env = partial(variables.save_env, key=key, holder=command.operation_id, env=env)
    return Intent(parent.id, command, [save_env] if env else [])


async def request(
    caller: Caller, reference: str, kind: wire.OperationKind, options: Options
) -> Intent:
    found, _ = await caller.first_look(reference)
    return Intent(found.id, operations.command(caller, kind, options), loaded=found)
