"""E2B's code interpreter: its template is our `science`, and its port leads to our cells."""

import base64
from typing import Final

import msgspec

from sandlot_api.e2b import views
from sandlot_api.http.caller import Backend, Caller
from sandlot_api.ports.hostnames import PortName
from sandlot_api.ports.tunnel import tunnel_to
from sandlot_shared.domain.egress.ceiling import INTERPRETER_PORT
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.store.projections import sandboxes, templates
from sandlot_shared.store.state import variables

TEMPLATE = "code-interpreter-v1"
BUILT_IN: Final = "science"
# Its other name, which a tenant's own template is less likely to hide.
BUILT_IN_ALIAS = "base-science"
PORT = INTERPRETER_PORT


async def means_built_in(caller: Caller, reference: str) -> bool:
    """As with any built-in template, a tenant's own of that name comes first."""
    return reference == TEMPLATE and not await templates.is_in_use(
        caller.store, caller.tenant_id, TEMPLATE
    )


async def has_own_server(caller: Caller, name: PortName) -> bool:
    """A template can bring one: that of E2B's image, or the one that earlier releases built in."""
    try:
        async with tunnel_to(caller, name):
            return True
    except RequestError as refusal:
        if refusal.code != Code.PORT_UNREACHABLE:
            raise
    return False


async def variables_header(backend: Backend, sandbox_id: str) -> tuple[bytes, bytes]:
    """The sandbox's variables, which its own server lacks because the build started that."""
    sandbox = await sandboxes.load(backend.store, sandbox_id)
    env = await variables.load_env(backend.store, backend.encryption_key, sandbox_id)
    encoded = base64.b64encode(msgspec.json.encode(env | views.variables(sandbox)))
    return b"x-sandbox-variables", encoded
