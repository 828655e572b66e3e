"""A sandbox's network policy, and the secrets and lists that a policy names."""

from litestar import delete, get, put

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import MANAGE, READ, USE
from sandlot_api.usecases import policies, sandbox_requests
from sandlot_api.usecases.operations import Accepted, Intent, submit_and_respond
from sandlot_shared.domain.events import NetworkOptions
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import host_lists, secrets


@put(
    "/sandboxes/{sandbox:str}/network",
    opt=USE,
    status_code=202,
    operation_class=takes(wire.NetworkPolicy),
)
async def replace_network(
    request: HttpRequest, sandbox: str, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Replaces the policy.

    The operation succeeds once the new policy is enforced, and the connections that it denies are
    closed.
    """
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.NetworkPolicy)

    async def plan() -> Intent:
        found = await caller.sandbox(sandbox)
        options = NetworkOptions(network=await policies.checked(caller, body, place=""))
        return Intent(found.id, sandbox_requests.command(caller, "network", options))

    claim = caller.claim(idempotency_key, "network", sandbox, body)
    return await submit_and_respond(caller, plan, wait, claim)


@put("/secrets/{name:str}", opt=MANAGE, operation_class=takes(wire.PutSecret))
async def put_secret(request: HttpRequest, name: str) -> wire.SecretInfo:
    """Stores or rotates a secret. No route returns a secret's value."""
    caller = caller_of(request)
    return await policies.put_secret(caller, name, await inputs.read_body(request, wire.PutSecret))


@get("/secrets", opt=MANAGE)
async def list_secrets(
    request: HttpRequest, cursor: str | None = None, limit: Limit = secrets.MAX_SECRETS
) -> wire.Page[wire.SecretInfo]:
    """Lists the secrets by name, without their values."""
    caller = caller_of(request)
    after = cursors.name_place(caller.store.region, cursor)
    found = await secrets.describe(caller.store, caller.tenant_id, after, limit)
    return cursors.page_by_name(caller.store.region, found, limit)


@delete("/secrets/{name:str}", opt=MANAGE)
async def delete_secret(request: HttpRequest, name: str) -> None:
    """Deletes a secret. Requests into which it would have been injected are refused from now on."""
    caller = caller_of(request)
    await secrets.erase(caller.store, caller.tenant_id, name, caller.key_id)
    await caller.backend.config_sync.announce(caller.tenant_id)


@get("/ceiling", opt=READ)
async def get_own_ceiling(request: HttpRequest) -> wire.Ceiling:
    """The most network access and public ports that the operator lets this tenant have."""
    return (await caller_of(request).bounds()).ceiling


@get("/host-lists", opt=READ)
async def list_host_lists(request: HttpRequest) -> wire.Page[wire.HostList]:
    found = await host_lists.load(caller_of(request).store)
    return wire.Page([wire.HostList(*each) for each in found.items()], None)


ROUTES = [
    replace_network,
    put_secret,
    list_secrets,
    delete_secret,
    get_own_ceiling,
    list_host_lists,
]
