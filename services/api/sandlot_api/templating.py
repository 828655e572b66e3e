"""Makes, tags and deletes templates' versions.

A build is a sandbox of its own, which runs the recipe, is captured and is deleted.
"""

from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from sandlot_api import inputs, operations, policies, recipes, specs
from sandlot_api.caller import Caller
from sandlot_api.operations import Intent
from sandlot_shared import telemetry, wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Options, Snapshot, Spec, Timers
from sandlot_shared.ids import Kind, new_id
from sandlot_shared.lifecycle import Sandbox, commands
from sandlot_shared.recipes import Recipe
from sandlot_shared.sizes import Size
from sandlot_shared.store import layers, streams, templates, variables

_OF_A_CAPTURE = ("sandbox_id", "tags", "pool_size")


def check_name(name: str) -> None:
    inputs.check_name("name", name)
    if name == wire.DEFAULT_TEMPLATE:
        raise inputs.invalid("name", f"{name} is built in")


async def describe(caller: Caller, name: str) -> wire.TemplateInfo:
    if found := await templates.describe(caller.store, caller.tenant_id, name=name):
        return found[0]
    raise Refusal(Code.NOT_FOUND, f"there is no template {name}")


async def plan_build(caller: Caller, name: str, body: wire.BuildTemplate) -> Intent:
    sources = (body.dockerfile, body.image, body.sandbox_id, body.upload == "image" or None)
    if sum(each is not None for each in sources) != 1:
        raise inputs.invalid("dockerfile, image, sandbox_id", "give one, or the upload `image`")
    if not body.sandbox_id:
        return await plan_recipe(caller, name, body, await recipes.for_build(caller, body))
    if others := [key for key in msgspec.to_builtins(body) if key not in _OF_A_CAPTURE]:
        raise inputs.invalid(others[0], "does not go with sandbox_id")
    return Intent((await caller.sandbox(body.sandbox_id)).id, await _capture(caller, name, body))


async def plan_recipe(
    caller: Caller,
    name: str,
    body: wire.BuildTemplate,
    recipe: Recipe,
    parent: tuple[Sandbox, Snapshot] | None = None,
    operation_id: str | None = None,
) -> Intent:
    """With `parent`, the steps begin on the disk of that version."""
    inputs.check_env(body.args, "args")
    size, options = Size(**specs.given_size(body)), Options()
    companions: list[streams.Companion] = []
    if parent:
        holder, layer = parent[0], parent[1].layer
        size = replace(size, disk_mib=max(size.disk_mib, holder.spec.size.disk_mib))
        options = Options(origin=layer, memory=False)
        companions.append(partial(layers.borrow, lender_id=holder.id, layer_id=layer.id))
    spec = Spec(
        template=name,
        size=size,
        env_names=tuple(body.args),
        network=await policies.checked(caller, body.network),
        queue_timeout_s=body.timeout_s,
        timers=Timers(idle_timeout_s=None),
        recipe=recipe,
        is_builder=True,
    )
    await caller.backend.fleet.refuse_unless_fits(spec)
    builder_id, create_id = (
        new_id(kind, caller.store.region) for kind in (Kind.SANDBOX, Kind.OPERATION)
    )
    capture = await _capture(caller, name, body)
    capture = replace(capture, operation_id=operation_id or capture.operation_id)
    create = commands.Create(
        builder_id, caller.tenant_id, spec, create_id, telemetry.traceparent(), options, capture
    )
    if body.args:
        key = caller.backend.encryption_key
        companions.append(partial(variables.save_env, key=key, holder=builder_id, env=body.args))
    return Intent(builder_id, create, companions)


async def change(caller: Caller, reference: str, body: wire.ChangeTemplate) -> wire.TemplateInfo:
    holder, version = await templates.resolve(caller.store, caller.tenant_id, reference)
    info = await describe(caller, reference.partition(":")[0])
    is_latest = any(
        each.id == version.id and wire.DEFAULT_TAG in each.tags for each in info.versions
    )
    if body.pool_size is not None and not (is_latest or body.tag == wire.DEFAULT_TAG):
        raise inputs.invalid("pool_size", f"only the version tagged {wire.DEFAULT_TAG} has a pool")
    # The pool is the template's, so it goes wherever that tag goes.
    pool_size = info.pool_size if body.pool_size is None else body.pool_size
    change = commands.ChangeTemplate(version.id, body.tag, pool_size)
    await streams.execute(caller.store, holder.id, change, loaded=holder)
    return await describe(caller, info.name)


async def untag(caller: Caller, name: str, tag: str) -> None:
    """From every version, oldest first, so that the tag never falls back to an earlier one."""
    for each in (await describe(caller, name)).versions[::-1]:
        holder, version = await templates.resolve(
            caller.store, caller.tenant_id, f"{name}:{each.id}"
        )
        if tag in version.tagged_at:
            change = commands.ChangeTemplate(version.id, tag, version.pool_size, untags=True)
            await streams.execute(caller.store, holder.id, change, loaded=holder)


async def delete(caller: Caller, reference: str) -> list[wire.Operation]:
    name, one, _ = reference.partition(":")
    versions = [] if one else (await describe(caller, name)).versions
    deletes = []
    for each in [f"{name}:{version.id}" for version in versions[::-1]] or [reference]:
        holder, version = await templates.resolve(caller.store, caller.tenant_id, each)
        command = operations.command(caller, "delete_snapshot", Options(snapshot_id=version.id))
        deletes.append(await operations.submit(caller, Intent(holder.id, command), None))
    return deletes


async def _capture(caller: Caller, name: str, body: wire.BuildTemplate) -> commands.Request:
    pool_size = body.pool_size
    with suppress(Refusal):
        pool_size = (await describe(caller, name)).pool_size if pool_size is None else pool_size
    options = Options(
        reason="build", template=name, tags=tuple(body.tags), pool_size=pool_size or 0
    )
    return operations.command(caller, "snapshot", options)
