"""A tenant's own API keys."""

from litestar import delete, get, post

from sandlot_api.http import cursors, inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Limit
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import MANAGE, READ
from sandlot_shared.domain.id_kinds import Kind, derived_id
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import tenants


# No scope is above `manage`, so the new key cannot have more than the calling one.
@post("/keys", opt=MANAGE, operation_class=takes(wire.CreateKey))
async def create_key(request: HttpRequest, idempotency_key: IdempotencyKey = None) -> wire.NewKey:
    """A repeat with the same `Idempotency-Key` is a 409, since only the key's hash is kept."""
    caller, body = caller_of(request), await inputs.read_body(request, wire.CreateKey)
    store, tenant_id = caller.store, caller.tenant_id
    issued = await tenants.issue_key(
        store,
        tenant_id,
        label=body.label,
        scopes=body.scopes,
        expires_in_s=body.expires_in_s,
        actor=caller.key_id,
        created_by=caller.key_id,
        key_id=idempotency_key and derived_id(Kind.KEY, store.region, tenant_id, idempotency_key),
    )
    await caller.backend.config_sync.announce(tenant_id)
    return issued


@get("/keys", opt=MANAGE)
async def list_keys(
    request: HttpRequest,
    include_inactive: bool = False,
    cursor: str | None = None,
    limit: Limit = 100,
) -> wire.Page[wire.KeyInfo]:
    """Newest first. `include_inactive` adds those that are revoked or expired."""
    caller = caller_of(request)
    found = await tenants.keys_of(
        caller.store,
        caller.tenant_id,
        limit=limit + 1,
        before=cursors.list_place(caller.store.region, cursor),
        include_inactive=include_inactive,
    )
    return cursors.page_of(caller.store.region, found, limit)


@delete("/keys/{key_id:str}", opt=MANAGE)
async def revoke_key(request: HttpRequest, key_id: str, cascade: bool = False) -> None:
    """Ends the key with its open requests, links, tokens and webhooks, in every region.

    `cascade` also revokes the keys that it made, and theirs.
    """
    caller = caller_of(request)
    await caller.backend.config_sync.revoke_key(key_id, caller.tenant_id, cascade, caller.key_id)


@get("/whoami", opt=READ)
async def whoami(request: HttpRequest) -> wire.Identity:
    """The calling key's tenant and scopes."""
    caller = caller_of(request)
    assert caller.key_id is not None
    return await tenants.identity_of(caller.store, caller.key_id)


ROUTES = [create_key, list_keys, revoke_key, whoami]
