"""Which region owns an id now, as far as this region knows.

An id ends in the region where it was made. Only a sandbox changes its owner, and each region that
it has left knows where it went. Its operations have all ended by then, and go along as history.
"""

from contextlib import suppress
from functools import partial

from sandlot_api.http.caller import Backend, Caller
from sandlot_api.regions import keeping
from sandlot_api.regions.rpc import Topic
from sandlot_api.usecases import operations
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id, region_of
from sandlot_shared.store.log import imported
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state import ownership

_Wake = tuple[str, str, str | None]
AWAIT_WAKE: Topic[_Wake, None] = Topic("move.wake", _Wake, None)
_HAS_OPERATION: Topic[str, bool] = Topic("owner.operation", str, bool)
_Name = tuple[str, str, str]
_HAS_NAME: Topic[_Name, bool] = Topic("owner.name", _Name, bool)


def serve(backend: Backend) -> None:
    AWAIT_WAKE.serve(backend.peers, partial(_await_wake, backend))
    _HAS_OPERATION.serve(backend.peers, partial(imported.has_operation, backend.store))
    _HAS_NAME.serve(backend.peers, partial(_has_name, backend))


async def owner_of(backend: Backend, an_id: str) -> str | None:
    """The region to ask, which may send the call on. None if the text is not a resource's id."""
    home = region_of(
        an_id, Kind.SANDBOX, Kind.OPERATION, Kind.SNAPSHOT, Kind.TEMPLATE, Kind.VOLUME, Kind.BATCH
    )
    if home and is_id(an_id, Kind.SANDBOX):
        return await _owner_of_sandbox(backend, an_id) or home
    if home and is_id(an_id, Kind.OPERATION) and home not in backend.peers.reachable:
        return await _keeper_of_operation(backend, an_id, home) or home
    return home


async def owner_of_name(backend: Backend, tenant_id: str, name: str) -> str | None:
    """A name still means a sandbox that has left, until that is deleted or the name used again."""
    peers, named = backend.peers, await ownership.named(backend.store, tenant_id, name)
    if named is None or not named.has_left:
        return None
    owner = await _owner_of_sandbox(backend, named.sandbox_id)
    if owner not in peers.others or owner in backend.fence.lost:
        return None
    return owner if await _HAS_NAME.ask(peers, owner, (tenant_id, name, named.sandbox_id)) else None


async def after_move(backend: Backend, reference: str, tenant_id: str | None) -> None:
    """Returns once no move of the sandbox is under way here. A name needs `tenant_id`."""
    named = await ownership.named(backend.store, tenant_id, reference) if tenant_id else None
    sandbox_id = named.sandbox_id if named else reference
    with backend.event_waiters.watch(sandbox_id) as changed:
        while await sandboxes.is_leaving(backend.store, sandbox_id):
            await changed.wait()
            changed.clear()


async def _owner_of_sandbox(backend: Backend, sandbox_id: str) -> str | None:
    known = await ownership.whereabouts(backend.store, sandbox_id)
    if known.coming_from in backend.peers.others and not known.is_here:
        # The move may be committed, and then its old owner would send the call back here.
        with suppress(RequestError):
            await keeping.refresh(backend, known.coming_from, sandbox_id)
        known = await ownership.whereabouts(backend.store, sandbox_id)
    return backend.store.region if known.is_here else known.elsewhere


async def _keeper_of_operation(backend: Backend, operation_id: str, home: str) -> str | None:
    peers = backend.peers
    for region in peers.region, *(each for each in peers.others if each in peers.reachable):
        with suppress(RequestError):
            if region != home and await _HAS_OPERATION.ask(peers, region, operation_id):
                return region
    return None


async def _has_name(backend: Backend, question: _Name) -> bool:
    tenant_id, name, sandbox_id = question
    await _owner_of_sandbox(backend, sandbox_id)
    named = await ownership.named(backend.store, tenant_id, name)
    return named is not None and named.sandbox_id == sandbox_id


async def _await_wake(backend: Backend, question: _Wake) -> None:
    tenant_id, sandbox_id, wake_id = question
    await _owner_of_sandbox(backend, sandbox_id)
    if wake_id:
        await operations.get(Caller(backend, tenant_id), wake_id, wire.MAX_WAIT_S)
