"""The named lists of hosts."""

from litestar import delete, get, put

from sandlot_api.admin.operator import operator_of
from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.openapi import takes
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import host_lists


@put("/host-lists/{name:str}", operation_class=takes(wire.PutHostList))
async def put_host_list(request: HttpRequest, name: str) -> wire.HostList:
    """Makes or replaces a list, in every region. Running sandboxes follow within seconds."""
    operator, body = operator_of(request), await inputs.read_body(request, wire.PutHostList)
    entries = await host_lists.put(operator.store, name, body.entries, operator.key_id)
    return wire.HostList(name, entries)


@get("/host-lists")
async def list_all_host_lists(request: HttpRequest) -> wire.Page[wire.HostList]:
    """All lists together fit in one page."""
    found = await host_lists.load(operator_of(request).store)
    return wire.Page([wire.HostList(*each) for each in found.items()], None)


@delete("/host-lists/{name:str}")
async def delete_host_list(request: HttpRequest, name: str) -> None:
    """A policy that denies the list then denies everything."""
    operator = operator_of(request)
    await host_lists.remove(operator.store, name, operator.key_id)


ROUTES = [put_host_list, list_all_host_lists, delete_host_list]
