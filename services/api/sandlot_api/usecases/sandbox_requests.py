"""Checks requests about sandboxes, and turns each into the command that is to be recorded."""

from msgspec.structs import replace

from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller
from sandlot_api.regions import moving
from sandlot_api.usecases import operations, origins, policies, specs, volume_requests
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.events import (
    CreateOptions,
    ForkOptions,
    Options,
    ResizeOptions,
    RollbackOptions,
)
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.capacity import reserved_size
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.ids import Kind, new_id, region_of
from sandlot_shared.store.config import defaults
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import variables


async def create(
    caller: Caller, body: wire.CreateSandbox, *, starts_entrypoint: bool = True
) -> Intent:
    """Without `starts_entrypoint`, one that a template has saved running still runs."""
    region = caller.store.region
    inputs.check_env(body.env)
    if body.region and body.regions:
        raise inputs.invalid("regions", "does not go with region")
    caller.backend.peers.require_known("region", [body.region or region])
    caller.backend.peers.require_known("regions", body.regions or ())
    if region not in (body.regions or [body.region or region]):
        raise inputs.invalid("region", f"this request cannot be passed on from {region}")
    await moving.check_replica_region(caller, body.replica_region)
    await policies.check_ports(caller, body.public_ports)
    sandbox_id, operation_id = new_id(Kind.SANDBOX, region), new_id(Kind.OPERATION, region)
    origin = await origins.choose(caller, body, await policies.checked(caller, body.network))
    layer = origin.snapshot.layer if origin.snapshot else None
    record = body.record
    if record is None:
        record = (await defaults.load(caller.store, caller.tenant_id)).record
    spec = replace(origin.spec, record=record, entrypoint=body.entrypoint and starts_entrypoint)
    mounts = await volume_requests.mounts_for(caller, body, layer)
    spec = replace(spec, volumes=mounts.volumes)
    await volume_requests.require_fit(caller, spec)
    awaits = origin.snapshot is not None and origin.snapshot.awaits_entrypoint
    options = CreateOptions(origin=layer, memory=origin.memory, awaits_entrypoint=awaits)
    trace = telemetry.traceparent()
    return Intent(
        sandbox_id,
        commands.Create(sandbox_id, caller.tenant_id, spec, operation_id, trace, options),
        is_new=True,
        guards=[*operations.borrowing(origin.snapshot), *mounts.guards],
        alongside=variables.save(caller.backend.encryption_key, sandbox_id, body.env),
    )


async def fork(caller: Caller, sandbox: str, body: wire.ForkSandbox) -> Intent:
    parent, key = await caller.sandbox(sandbox), caller.backend.encryption_key
    env = await variables.load_env(caller.store, key, parent.id) | body.env
    inputs.check_env(env)
    children = tuple(new_id(Kind.SANDBOX, caller.store.region) for _ in range(body.count))
    network = await policies.checked(caller, body.network) if body.network else None
    await moving.check_replica_region(caller, body.replica_region)
    await policies.check_ports(caller, body.public_ports)
    spec, bounds = specs.for_children(body, parent, env, network), await caller.bounds()
    # The parent may still have what a ceiling has just forbidden, and must not pass that on.
    ports = bounds.narrow_ports(spec.public_ports)
    spec = replace(spec, network=bounds.narrow_network(spec.network), public_ports=ports)
    forking = command(caller, "fork", ForkOptions(children=children, child_spec=spec))
    return Intent(
        parent.id,
        forking,
        guards=volume_requests.room_for_copies(caller, parent.spec.volumes, body.count),
        alongside=variables.save(key, forking.operation_id, env),
    )


async def roll_back(caller: Caller, reference: str, body: wire.RollBack) -> Intent:
    sandbox, here = await caller.sandbox(reference), caller.store.region
    if (home := region_of(body.snapshot_id, Kind.SNAPSHOT)) in caller.backend.peers.others:
        why = f"is in the region {home}; copy it to {here}, and roll back to the copy"
        raise inputs.invalid("snapshot_id", why)
    snapshot = await snapshots.resolve(caller.store, caller.tenant_id, body.snapshot_id)
    if snapshot.made_from != sandbox.spec.template:
        raise inputs.invalid("snapshot_id", "is of a sandbox of another template")
    guards = operations.borrowing(snapshot)
    if not body.keep_volumes:
        volume_requests.check_rollback(sandbox, snapshot.layer)
        # The rollback may keep a version as a new volume, which cannot be refused by then.
        guards += volume_requests.room_for_copies(caller, snapshot.layer.volumes, count=0)
    options = RollbackOptions(
        keep_volumes=body.keep_volumes,
        origin=snapshot.layer,
        snapshot_id=snapshot.id,
        size=snapshot.size,
        memory=body.memory,
        is_own=snapshot.sandbox_id == sandbox.id,
        awaits_entrypoint=snapshot.awaits_entrypoint,
    )
    rollback = command(caller, "rollback", options)
    return Intent(sandbox.id, rollback, guards=guards)


async def resize(caller: Caller, reference: str, body: wire.ResizeSandbox) -> Intent:
    if not (body.cpus or body.memory_mib or body.disk_mib):
        raise inputs.invalid("cpus, memory_mib, disk_mib", "give at least one")
    sandbox = await caller.sandbox(reference)
    options = ResizeOptions(
        cpus=body.cpus, memory_mib=body.memory_mib, disk_mib=body.disk_mib, restart=body.restart
    )
    spec = replace(sandbox.spec, size=options.applied_to(sandbox.spec.size))
    await caller.backend.worker_cache.require_fit(reserved_size(spec))
    return Intent(sandbox.id, command(caller, "resize", options), loaded=sandbox)


async def request(
    caller: Caller, reference: str, kind: wire.OperationKind, options: Options
) -> Intent:
    found = await caller.sandbox(reference)
    return Intent(found.id, command(caller, kind, options), loaded=found)


def command(caller: Caller, kind: wire.OperationKind, options: Options) -> commands.Request:
    operation_id = operations.new_operation_id(caller)
    return commands.Request(kind, operation_id, telemetry.traceparent(), options)
