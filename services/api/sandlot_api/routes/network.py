"""A sandbox's network policy, and the secrets and lists that a policy names."""

from litestar import delete, get, put

from sandlot_api import inputs, operations, policies
from sandlot_api.caller import HttpRequest, caller_of
from sandlot_api.inputs import IdempotencyKey, Wait
from sandlot_api.openapi import takes
from sandlot_api.operations import Accepted, Intent, carry_out
from sandlot_shared import wire
from sandlot_shared.events import Options
from sandlot_shared.store import host_lists, secrets


@put("/sandboxes/{sandbox:str}/network", status_code=202, operation_class=takes(wire.NetworkPolicy))
async def replace_network(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Succeeds once the policy holds, and the connections that it denies are closed."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.NetworkPolicy)

    async def plan() -> Intent:
        found = await caller.sandbox(sandbox)
        options = Options(network=await policies.checked(caller, body, place=""))
        return Intent(found.id, operations.command(caller, "network", options))

    claim = caller.claim(idempotency_key, "network", sandbox, body)
    return await carry_out(caller, plan, wait, claim)


@put("/secrets/{name:str}", operation_class=takes(wire.PutSecret))
async def put_secret(request: HttpRequest, name: str) -> wire.SecretInfo:
    """Stores or rotates it. No route gives a value back."""
    caller = caller_of(request)
    return await policies.put_secret(caller, name, await inputs.read_body(request, wire.PutSecret))


@get("/secrets")
async def list_secrets(request: HttpRequest) -> wire.Page[wire.SecretInfo]:
    caller = caller_of(request)
    return wire.Page(await secrets.describe(caller.store, caller.tenant_id), None)


@delete("/secrets/{name:str}")
async def delete_secret(request: HttpRequest, name: str) -> None:
    """Requests that would have carried it are refused from now on."""
    caller = caller_of(request)
    await secrets.erase(caller.store, caller.tenant_id, name)


@get("/host-lists")
async def list_host_lists(request: HttpRequest) -> wire.Page[wire.HostList]:
    found = await host_lists.load(caller_of(request).store)
    return wire.Page([wire.HostList(*each) for each in found.items()], None)


ROUTES = [replace_network, put_secret, list_secrets, delete_secret, list_host_lists]
