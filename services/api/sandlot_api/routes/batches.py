"""Creating many sandboxes with one operation."""

from functools import partial

from litestar import delete, get, patch, post

from sandlot_api.http import inputs
from sandlot_api.http.caller import HttpRequest, caller_of
from sandlot_api.http.inputs import IdempotencyKey, Wait
from sandlot_api.http.openapi import takes
from sandlot_api.http.scopes import READ, USE
from sandlot_api.regions import creates
from sandlot_api.routes.operations import Commit, delete_sandbox
from sandlot_api.routes.sandboxes import AsOf, get_sandbox, update_sandbox
from sandlot_api.usecases import batch_requests
from sandlot_api.usecases.operations import Accepted, accepted
from sandlot_shared.protocol import wire

_NAME = "batch"
_PATH = f"/sandboxes/{_NAME}"


@post(_PATH, opt=USE, operation_class=takes(wire.CreateBatch), status_code=202)
async def create_batch(
    request: HttpRequest, wait: Wait = None, idempotency_key: IdempotencyKey = None
) -> Accepted:
    """Ends once every sandbox runs or has failed. Canceling it deletes them all."""
    caller = caller_of(request)
    body = await inputs.read_body(request, wire.CreateBatch)
    claim = caller.claim(idempotency_key, "batch", body)
    plan = partial(batch_requests.create, caller, creates.after_failover(request, body))
    return accepted(await creates.submit(request, body, plan, wait, claim), wait)


# The router gives a literal path all methods, which would hide a sandbox that has this name.


@get(_PATH, opt=READ, include_in_schema=False)
async def get_namesake(request: HttpRequest, as_of: AsOf = None) -> wire.SandboxInfo:
    info: wire.SandboxInfo = await get_sandbox.fn(request, _NAME, as_of)
    return info


@patch(_PATH, opt=USE, include_in_schema=False)
async def update_namesake(request: HttpRequest) -> wire.SandboxInfo:
    info: wire.SandboxInfo = await update_sandbox.fn(request, _NAME)
    return info


@delete(_PATH, opt=USE, status_code=202, include_in_schema=False)
async def delete_namesake(
    request: HttpRequest,
    commit: Commit = True,
    wait: Wait = None,
    idempotency_key: IdempotencyKey = None,
) -> Accepted:
    answer: Accepted = await delete_sandbox.fn(
        request, _NAME, commit=commit, wait=wait, idempotency_key=idempotency_key
    )
    return answer


ROUTES = [create_batch, get_namesake, update_namesake, delete_namesake]
