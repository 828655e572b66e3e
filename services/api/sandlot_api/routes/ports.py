"""The addresses of a sandbox's ports, and links to them."""

from litestar import delete, get, post
from msgspec.structs import asdict

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of, ports_domain_for
from sandlot_api.http.inputs import Limit, Port
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.ports.hostnames import PortName, new_token
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import links


@get("/sandboxes/{sandbox:str}/ports/{port:int}", opt=READ)
async def get_port(request: HttpRequest, sandbox: str, port: Port) -> wire.PortInfo:
    """Returns the port's URL, whether or not anything listens on it."""
    found = await caller_of(request).sandbox(sandbox)
    url = _url(request, PortName(port, found.id))
    return wire.PortInfo(port=port, public=port in found.spec.public_ports, url=url)


@post(
    "/sandboxes/{sandbox:str}/ports/{port:int}/links", opt=USE, operation_class=takes(wire.MakeLink)
)
async def make_link(request: HttpRequest, sandbox: str, port: Port) -> wire.PortLink:
    """Anyone who has the link can reach the port, until it or the calling key ends."""
    caller, body = caller_of(request), await inputs.read_body(request, wire.MakeLink)
    assert caller.key_id
    found, token = await caller.sandbox(sandbox), new_token()
    link = await links.create(caller.store, found, port, token, body.ttl_s, caller.key_id)
    return wire.PortLink(**asdict(link), url=_url(request, PortName(port, found.id, token)))


@get("/sandboxes/{sandbox:str}/links", opt=READ)
async def list_links(
    request: HttpRequest, sandbox: str, cursor: str | None = None, limit: Limit = 100
) -> wire.Page[wire.LinkInfo]:
    """Lists the links that work, newest first and without their URLs."""
    caller = caller_of(request)
    store, sandbox_id = caller.store, (await caller.sandbox(sandbox)).id
    before = cursors.list_place(store.region, cursor)
    found = await links.of_sandbox(store, sandbox_id, limit=limit + 1, before=before)
    return cursors.page_of(store.region, found, limit)


@delete("/sandboxes/{sandbox:str}/links/{link_id:str}", opt=USE)
async def revoke_link(request: HttpRequest, sandbox: str, link_id: str) -> None:
    """Refuses the link from now on, and ends its open connections."""
    caller = caller_of(request)
    await links.revoke(caller.store, await caller.sandbox(sandbox), link_id, caller.key_id)


def _url(request: HttpRequest, name: PortName) -> str:
    return f"{request.scope['scheme']}://{name.host(ports_domain_for(request))}"


ROUTES = [get_port, make_link, list_links, revoke_link]
