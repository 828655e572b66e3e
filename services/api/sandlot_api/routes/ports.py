"""The addresses of a sandbox's ports."""

import time
from datetime import UTC, datetime

from litestar import get, post

from sandlot_api import inputs
from sandlot_api.caller import HttpRequest, caller_of, ports_domain_for
from sandlot_api.inputs import Port
from sandlot_api.openapi import takes
from sandlot_api.ports.names import PortName, signed
from sandlot_shared import wire


@get("/sandboxes/{sandbox:str}/ports/{port:int}")
async def get_port(request: HttpRequest, sandbox: str, port: Port) -> wire.PortInfo:
    """Whether or not anything listens there."""
    found = await caller_of(request).sandbox(sandbox)
    url = _url(request, PortName(port, found.id))
    return wire.PortInfo(port=port, public=port in found.spec.public_ports, url=url)


@post("/sandboxes/{sandbox:str}/ports/{port:int}/links", operation_class=takes(wire.MakeLink))
async def make_link(request: HttpRequest, sandbox: str, port: Port) -> wire.PortLink:
    """Whoever has the link reaches that port until it expires."""
    caller = caller_of(request)
    expires_at_s = int(time.time() + (await inputs.read_body(request, wire.MakeLink)).ttl_s) + 1
    name = PortName(port, (await caller.sandbox(sandbox)).id)
    url = _url(request, signed(caller.backend.encryption_key, name, expires_at_s))
    return wire.PortLink(url, datetime.fromtimestamp(expires_at_s, UTC))


def _url(request: HttpRequest, name: PortName) -> str:
    return f"{request.scope['scheme']}://{name.host(ports_domain_for(request))}"


ROUTES = [get_port, make_link]
