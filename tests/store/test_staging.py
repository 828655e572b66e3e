"""How long an upload waits for the build that uses it."""

from sandlot_shared.domain.commands import Cancel
from sandlot_shared.domain.events import BuildOptions
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.template.commands import Build
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.templates import TEMPLATES
from sandlot_shared.store.state import staging


async def test_an_upload_outlasts_its_hour_while_its_build_is_queued(store):
    async def content():
        yield b"context"

    async def owners_after_pruning():
        await staging.prune(store)
        return [row[0] for row in await store.pool.fetch("SELECT tenant_id FROM staged")]

    building, idle = [await tenants.ensure_tenant(store, name) for name in ("building", "idle")]
    for tenant_id in building, idle:
        await staging.put(store, tenant_id, "files", content())
    template_id, operation_id = new_id(Kind.TEMPLATE, "local"), new_id(Kind.OPERATION, "local")
    options = BuildOptions(recipe=Recipe(upload="context"))
    build = Build(template_id, building, "web", operation_id, None, options)
    await append(store, TEMPLATES, template_id, build)
    await store.pool.execute(
        """
        UPDATE staged SET used_at = now() - interval '3 hours';
        UPDATE templates SET document = jsonb_set(
            document, '{operations,0,requested_at}', to_jsonb(now() - interval '3 hours')
        )
        """
    )
    assert await owners_after_pruning() == [building]
    await append(store, TEMPLATES, template_id, Cancel(operation_id))
    assert await owners_after_pruning() == []
