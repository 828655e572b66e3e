"""Checks requests about templates: builds, tags and deletes."""

from contextlib import suppress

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
from sandlot_shared.store.config import shared_templates
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import templates
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.state import variables
from sandlot_shared.store.statements import Statement, as_one

_FIELDS_WITH_SANDBOX = ("sandbox_id", "tags", "pool_size")


def check_name(name: str) -> None:
    inputs.check_name("name", name)
    if name == wire.DEFAULT_TEMPLATE:
        raise inputs.invalid("name", f"{name} is built in")


def id_of(caller: Caller, name: str) -> str:
    return template_id_of(caller.store.region, caller.tenant_id, name)


async def describe(caller: Caller, name: str) -> wire.TemplateInfo:
    found = await templates.describe(caller.store, caller.tenant_id, name=name)
    if not found and await caller.backend.config_sync.catch_up():
        found = await templates.describe(caller.store, caller.tenant_id, name=name)
    if not found:
        raise RequestError(Code.NOT_FOUND, f"there is no template {name}")
    return found[0]


async def find(caller: Caller, reference: str) -> templates.Version:
    """Also finds a version that another region has built a moment ago."""
    try:
        return await templates.resolve(caller.store, caller.tenant_id, reference)
    except RequestError:
        if not await caller.backend.config_sync.catch_up():
            raise
    return await templates.resolve(caller.store, caller.tenant_id, reference)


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
    store, tenant_id = caller.store, caller.tenant_id
    version = await find(caller, reference)
    name, shared = version.template, []
    if body.tag:
        given = await shared_templates.tags_given(store, tenant_id, name, version.id)
        if len(given | {body.tag}) > max(wire.MAX_TAGS, len(given)):
            raise RequestError(Code.TOO_MANY, f"a version can be given {wire.MAX_TAGS} tags")
        shared = shared_templates.share(tenant_id, name, version.id, [body.tag])
    latest_id = await _tagged(caller, name, wire.DEFAULT_TAG)
    command = commands.Change(version.id, body.tag, body.pool_size, version.is_foreign, latest_id)
    await _record(caller, name, command, shared)
    return await describe(caller, name)


async def untag(caller: Caller, name: str, tag: str) -> None:
    if version_id := await _tagged(caller, name, tag):
        shared = shared_templates.untag(caller.tenant_id, name, tag)
        await _record(caller, name, commands.Untag(tag, version_id), shared)


async def delete(caller: Caller, reference: str) -> list[wire.Operation]:
    """Returns the operations that delete snapshots in this region. The others delete their own."""
    name, names_one, _ = reference.partition(":")
    await caller.backend.config_sync.catch_up()
    if names_one:
        version_ids = [(await find(caller, reference)).id]
    else:
        # Oldest first, so that no tag falls back to an earlier version meanwhile.
        version_ids = [each.id for each in (await describe(caller, name)).versions[::-1]]
    store, deletes = caller.store, []
    for version_id in version_ids:
        snapshot = await templates.snapshot_of(store, caller.tenant_id, name, version_id)
        if snapshot is None or snapshot.copy_of:
            text, values = as_one(shared_templates.remove(caller.tenant_id, name, version_id))
            await store.pool.execute(text, *values)
        if snapshot:
            intent = operations.delete_snapshot(caller, snapshot.id)
            deletes.append(await operations.submit(caller, intent, None))
    await caller.backend.config_sync.announce(caller.tenant_id)
    return deletes


async def _tagged(caller: Caller, name: str, tag: str) -> str | None:
    with suppress(RequestError):
        return (await templates.resolve(caller.store, caller.tenant_id, f"{name}:{tag}")).id
    return None


async def _record(caller: Caller, name: str, command: object, shared: list[Statement]) -> None:
    store, template_id, actor = caller.store, id_of(caller, name), caller.key_id
    opening = commands.Open(template_id, caller.tenant_id, name)
    opened = (await append(store, TEMPLATES, template_id, opening, actor=actor)).state
    await append(
        store, TEMPLATES, template_id, command, actor=actor, loaded=opened, alongside=shared
    )
    await caller.backend.config_sync.announce(caller.tenant_id)


def _build_command(
    caller: Caller, name: str, operation_id: str, options: BuildOptions
) -> commands.Build:
    trace = telemetry.traceparent()
    return commands.Build(id_of(caller, name), caller.tenant_id, name, operation_id, trace, options)
