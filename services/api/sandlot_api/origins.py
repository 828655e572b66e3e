"""What a new sandbox starts from: a snapshot, an image, a tenant's template or the built-in one."""

from typing import NamedTuple

from msgspec.structs import replace

from sandlot_api import recipes, specs
from sandlot_api.caller import Caller
from sandlot_api.inputs import invalid
from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Options, Spec
from sandlot_shared.recipes import Recipe
from sandlot_shared.store import snapshots, templates

_NAMES_SHOWN = 20


class Origin(NamedTuple):
    spec: Spec
    options: Options = Options()
    lender_id: str = ""


async def choose(caller: Caller, body: wire.CreateSandbox, network: wire.NetworkPolicy) -> Origin:
    """Refuses what no known worker could ever run."""
    if body.image is not None:
        if body.snapshot_id or body.template != wire.DEFAULT_TEMPLATE:
            raise invalid("image", "does not go with a template or a snapshot_id")
        recipe = Recipe(image=recipes.image_name("image", body.image))
        spec = specs.for_create(body, None, network)
        origin = Origin(replace(spec, template=recipe.image, recipe=recipe))
    elif body.snapshot_id:
        holder, snapshot = await snapshots.resolve(caller.store, caller.tenant_id, body.snapshot_id)
        spec = specs.for_create(body, (holder, snapshot), network)
        origin = Origin(spec, Options(origin=snapshot.layer, memory=body.memory), holder.id)
    elif body.template == wire.DEFAULT_TEMPLATE:
        origin = Origin(specs.for_create(body, None, network))
    else:
        origin = await _template(caller, body, specs.for_create(body, None, network))
    await caller.backend.fleet.refuse_unless_fits(origin.spec)
    return origin


async def _template(caller: Caller, body: wire.CreateSandbox, spec: Spec) -> Origin:
    try:
        holder, version = await templates.resolve(caller.store, caller.tenant_id, body.template)
    except Refusal:
        own = await templates.describe(caller.store, caller.tenant_id, limit=_NAMES_SHOWN)
        names = ", ".join([wire.DEFAULT_TEMPLATE, *(each.name for each in own)])
        message = f"template: there is none called {body.template}; there is {names}"
        raise Refusal(Code.UNSATISFIABLE, message) from None
    spec, saved = specs.of_template(spec, body, holder, version), version.layer.capture
    fleet = await caller.backend.fleet.read()
    loads = not fleet or any(each.status.compatibility == saved.compatibility for each in fleet)
    # Otherwise its disk boots, and its start command runs again.
    memory = loads and spec.size == holder.spec.size
    return Origin(spec, Options(origin=version.layer, memory=memory), holder.id)
