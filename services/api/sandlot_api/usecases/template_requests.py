"""Checks requests about templates: builds, tags and deletes."""

import msgspec
from msgspec.structs import replace

from sandlot_api.http import inputs
from sandlot_api.http.caller import Caller
from sandlot_api.usecases import operations, policies, recipes
from sandlot_api.usecases.operations import Intent
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import BuildOptions, Snapshot, SnapshotOptions
from sandlot_shared.domain.id_kinds import template_id_of
from sandlot_shared.domain.recipes import MAX_RECIPE_BYTES, SECRET_PREFIX, Recipe, reserved_size
from sandlot_shared.domain.sandbox.requests import check_state
from sandlot_shared.domain.template import commands
from sandlot_shared.domain.template.state import vm_id_of
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import telemetry
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import templates
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.state import variables

_FIELDS_WITH_SANDBOX = ("sandbox_id", "tags", "pool_size")


def check_name(name: str) -> None:
    inputs.check_name("name", name)
    if name == wire.DEFAULT_TEMPLATE:
        raise inputs.invalid("name", f"{name} is built in")


def id_of(caller: Caller, name: str) -> str:
    return template_id_of(caller.store.region, caller.tenant_id, name)


async def describe(caller: Caller, name: str) -> wire.TemplateInfo:
    if found := await templates.describe(caller.store, caller.tenant_id, name=name):
        return found[0]
    raise RequestError(Code.NOT_FOUND, f"there is no template {name}")


async def build(
    caller: Caller, name: str, body: wire.BuildTemplate, *, memory: bool = True
) -> Intent:
    """Without `memory`, a build from a sandbox takes its disk alone."""
    sources = (
        body.dockerfile,
        body.compose,
        body.image,
        body.sandbox_id,
        body.upload == "image" or None,
    )
    if sum(each is not None for each in sources) != 1:
        raise inputs.invalid(
            "dockerfile, compose, image, sandbox_id", "give one, or the upload `image`"
        )
    if not body.sandbox_id:
        return await build_recipe(caller, name, body, await recipes.for_build(caller, body))
    if others := [key for key in msgspec.to_builtins(body) if key not in _FIELDS_WITH_SANDBOX]:
        raise inputs.invalid(others[0], "does not go with sandbox_id")
    sandbox = await caller.sandbox(body.sandbox_id)
    check_state(sandbox, "snapshot", SnapshotOptions(memory=memory))
    options = BuildOptions(
        tags=body.tags, pool_size=body.pool_size, sandbox_id=sandbox.id, memory=memory
    )
    command = _build_command(caller, name, operations.new_operation_id(caller), options)
    return Intent(command.template_id, command)


async def build_recipe(
    caller: Caller,
    name: str,
    body: wire.BuildTemplate,
    recipe: Recipe,
    parent: Snapshot | None = None,
    operation_id: str | None = None,
) -> Intent:
    """With `parent`, the steps begin on that snapshot's disk."""
    inputs.check_env(body.args, "args")
    sealed = body.args | {SECRET_PREFIX + name: value for name, value in body.secrets.items()}
    if len(msgspec.json.encode(sealed)) > inputs.MAX_ENV_BYTES:
        raise inputs.invalid("args, secrets", f"take over {inputs.MAX_ENV_BYTES} bytes as JSON")
    if (size_bytes := len(msgspec.json.encode(recipe))) > MAX_RECIPE_BYTES:
        why = f"take {size_bytes} bytes as JSON, and the limit is {MAX_RECIPE_BYTES}"
        raise RequestError(Code.TOO_LARGE, f"the build's steps and commands {why}")
    size = recipes.size_for(body)
    if parent:
        size = replace(size, disk_mib=max(size.disk_mib, parent.size.disk_mib))
    options = BuildOptions(
        tags=body.tags,
        pool_size=body.pool_size,
        recipe=recipe,
        origin=parent.layer if parent else None,
        size=size,
        env_names=tuple(sealed),
        network=await policies.checked(caller, body.network),
    )
    await caller.backend.worker_cache.require_fit(size)
    try:
        await caller.backend.worker_cache.require_fit(reserved_size(recipe, size))
    except RequestError as error:
        why = f"BuildKit's VM is larger than the template's. Its {error.message}"
        raise RequestError(error.code, why) from None
    operation_id = operation_id or operations.new_operation_id(caller)
    command = _build_command(caller, name, operation_id, options)
    args = variables.save(caller.backend.encryption_key, vm_id_of(operation_id), sealed)
    return Intent(command.template_id, command, guards=operations.borrowing(parent), alongside=args)


async def change(caller: Caller, reference: str, body: wire.ChangeTemplate) -> wire.TemplateInfo:
    name = reference.partition(":")[0]
    version = await templates.resolve(caller.store, caller.tenant_id, reference)
    command = commands.Change(version.id, body.tag, body.pool_size)
    await append(caller.store, TEMPLATES, id_of(caller, name), command, actor=caller.key_id)
    return await describe(caller, name)


async def untag(caller: Caller, name: str, tag: str) -> None:
    untag = commands.Untag(tag)
    await append(caller.store, TEMPLATES, id_of(caller, name), untag, actor=caller.key_id)


async def delete(caller: Caller, reference: str) -> list[wire.Operation]:
    """Oldest first, so that no tag falls back to an earlier version meanwhile."""
    name, names_one, _ = reference.partition(":")
    if names_one:
        version_ids = [(await templates.resolve(caller.store, caller.tenant_id, reference)).id]
    else:
        version_ids = [each.id for each in (await describe(caller, name)).versions[::-1]]
    return [
        await operations.submit(caller, operations.delete_snapshot(caller, each), None)
        for each in version_ids
    ]


def _build_command(
    caller: Caller, name: str, operation_id: str, options: BuildOptions
) -> commands.Build:
    trace = telemetry.traceparent()
    return commands.Build(id_of(caller, name), caller.tenant_id, name, operation_id, trace, options)
