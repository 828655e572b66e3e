"""The list of the built-in templates."""

from litestar import get
from msgspec.structs import asdict

from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.scopes import READ
from sandlot_shared.domain.built_ins import BUILT_INS
from sandlot_shared.protocol import wire
from sandlot_shared.store.projections import templates


@get("/built-in-templates", opt=READ)
async def list_built_in_templates(request: HttpRequest) -> wire.Page[wire.BuiltInTemplateInfo]:
    """The templates that every tenant has. They fit on one page."""
    caller = caller_of(request)
    prepared = await caller.backend.worker_cache.prepared_templates()
    items = [
        wire.BuiltInTemplateInfo(
            name=name,
            description=template.description,
            **asdict(template.size),
            min_disk_mib=template.min_disk_mib,
            prepared=name in prepared,
            hidden=await templates.is_in_use(caller.store, caller.tenant_id, name),
        )
        for name, template in BUILT_INS.items()
    ]
    return wire.Page(items, None)
