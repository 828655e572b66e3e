"""What a new sandbox starts from: a snapshot, an image, a tenant's template or a built-in one."""

from typing import NamedTuple

from msgspec.structs import replace

from sandlot_api.http.caller import Caller
from sandlot_api.http.inputs import invalid
from sandlot_api.regions import template_copies
from sandlot_api.usecases import recipes, specs
from sandlot_shared.domain.built_ins import BUILT_INS, built_in_name
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Snapshot, Spec
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.sandbox.capacity import built_in_template
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import snapshots, templates

_NAMES_SHOWN = 20


class Origin(NamedTuple):
    spec: Spec
    snapshot: Snapshot | None = None
    memory: bool = True


async def choose(caller: Caller, body: wire.CreateSandbox, network: wire.NetworkPolicy) -> Origin:
    """The spec and the snapshot for a create. Refuses a size that no known worker could run."""
    if body.image is not None:
        origin = await _image(caller, body, body.image, specs.for_create(body, None, network))
    elif body.registry_user is not None or body.registry_secret:
        raise invalid("registry_user, registry_secret", "go with an image")
    elif body.snapshot_id:
        snapshot = await snapshots.resolve(caller.store, caller.tenant_id, body.snapshot_id)
        origin = Origin(specs.for_create(body, snapshot, network), snapshot, body.memory)
    elif body.template == wire.DEFAULT_TEMPLATE:
        origin = Origin(specs.for_create(body, None, network))
    else:
        origin = await _template(caller, body, specs.for_create(body, None, network))
    await caller.backend.worker_cache.require_fit(origin.spec.size, built_in_template(origin.spec))
    every_s = caller.backend.checkpoint_every_s
    return origin._replace(spec=specs.with_default_checkpoints(origin.spec, body, every_s))


async def _image(caller: Caller, body: wire.CreateSandbox, image: str, spec: Spec) -> Origin:
    if body.snapshot_id or body.template != wire.DEFAULT_TEMPLATE:
        raise invalid("image", "does not go with a template or a snapshot_id")
    image = recipes.image_name("image", image)
    await recipes.check_login_secret(caller, body.registry_user, body.registry_secret)
    if body.registry_secret:
        recipes.check_login(image)
    # The disk gets the entrypoint in any case, because creates with and without it share a boot.
    recipe = Recipe(
        image=image,
        entrypoint=True,
        registry_user=body.registry_user,
        registry_secret=body.registry_secret,
    )
    return Origin(replace(spec, template=image, recipe=recipe))


async def _template(caller: Caller, body: wire.CreateSandbox, spec: Spec) -> Origin:
    name = built_in_name(body.template)
    # A tenant's own template hides a built-in one of its name.
    if name and not await templates.is_in_use(caller.store, caller.tenant_id, body.template):
        return Origin(replace(spec, template=name, size=specs.size_for_built_in(name, body)))
    try:
        version = await template_copies.snapshot_of(caller, body.template)
    except RequestError as error:
        if error.code != Code.NOT_FOUND:
            raise
        own = await templates.describe(caller.store, caller.tenant_id, limit=_NAMES_SHOWN)
        names = ", ".join(dict.fromkeys([*BUILT_INS, *(each.name for each in own)]))
        message = f"template: there is none called {body.template}; there is {names}"
        raise RequestError(Code.UNSATISFIABLE, message) from None
    spec, saved = specs.of_template(spec, body, version), version.layer.capture
    fits = await caller.backend.worker_cache.can_load(saved)
    # A build with `ready` alone saves its entrypoint running, so only a boot is without it.
    is_unwanted = not body.entrypoint and version.ready and not version.start
    # Without its memory, the version's disk boots and its start command runs again.
    return Origin(spec, version, memory=fits and spec.size == version.size and not is_unwanted)
