"""Brings the bytes of a template's version into this region, at its first use here.

The copy is a snapshot of this region. Its name derives from the version, and a copy holds its name
from its request on. So of several first uses one starts the copy, and the others wait for it.
"""

from contextlib import suppress

import msgspec

from sandlot_api.http.caller import Backend, Caller
from sandlot_api.regions import copying
from sandlot_api.regions.peers import Unreachable
from sandlot_api.usecases import operations, template_requests
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import CopyOptions, ForeignLayer, Snapshot
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, region_of
from sandlot_shared.store.config import confinement, shared_templates
from sandlot_shared.store.projections import templates

_TOPIC = "template_version"


class _Wanted(msgspec.Struct):
    tenant_id: str
    reference: str
    region: str


class _Held(msgspec.Struct):
    snapshot: Snapshot
    source: dict[str, str]


async def snapshot_of(caller: Caller, reference: str) -> Snapshot:
    """What a sandbox or a build can start from. The copy goes on if the caller hangs up."""
    version = await template_requests.find(caller, reference)
    reference = shared_templates.version_name(version.template, version.id)
    while version.snapshot is None:
        if operation_id := version.copy_operation_id or await _start_copy(caller, version):
            copy = await operations.get(caller, operation_id, wire.MAX_WAIT_S)
            if copy.error:
                why = f"could not be copied to {caller.store.region}: {copy.error.message}"
                raise RequestError(Code.UNAVAILABLE, f"the template {version.template} {why}")
        version = await templates.resolve(caller.store, caller.tenant_id, reference)
    return version.snapshot


async def _start_copy(caller: Caller, version: templates.Version) -> str | None:
    """Returns the id of its operation, or None if another call has started it first."""
    region, held = await _find_holder(caller, version)
    original = held.snapshot
    options = CopyOptions(
        foreign=ForeignLayer(region, original.layer),
        size=original.size,
        made_from=original.made_from,
        name=shared_templates.version_name(version.template, version.id),
        version=original,
    )
    try:
        intent = copying.copy_intent(caller, options, held.source)
        return (await operations.submit(caller, intent, None)).id
    except RequestError as error:
        if error.code != Code.NAME_TAKEN:
            raise
        return None


async def _find_holder(caller: Caller, version: templates.Version) -> tuple[str, _Held]:
    """Asks the region that built it, and then those that may have a copy."""
    peers, builder = caller.backend.peers, region_of(version.id, Kind.SNAPSHOT)
    allowed = await confinement.allowed(caller.store, caller.tenant_id, peers.others)
    reference = shared_templates.version_name(version.template, version.id)
    question = msgspec.json.encode(_Wanted(caller.tenant_id, reference, peers.region))
    asked, silent = [each for each in peers.others if each == builder or each in allowed], []
    for region in sorted(asked, key=lambda each: (each not in peers.reachable, each != builder)):
        try:
            async with caller.request.while_connected():
                answer = await peers.ask(region, _TOPIC, question)
        except Unreachable:
            silent.append(region)
            continue
        if held := msgspec.json.decode(answer, type=_Held | None):
            return region, held
    what = f"the template {reference} has not been copied to {peers.region} yet"
    if silent:
        why = f"{what}, and the region {' and '.join(silent)}, which may have it, is not answering"
        raise RequestError(Code.UNAVAILABLE, why)
    raise RequestError(Code.WRONG_STATE, f"{what}, and no region has it any more; build it again")


def serve(backend: Backend) -> None:
    async def answer(question: bytes) -> bytes:
        wanted, held = msgspec.json.decode(question, type=_Wanted), None
        caller = Caller(backend, wanted.tenant_id)
        with suppress(RequestError):
            await confinement.require(caller.store, caller.tenant_id, wanted.region)
            version = await templates.resolve(caller.store, caller.tenant_id, wanted.reference)
            if snapshot := version.snapshot:
                source = await copying.source_keys(backend, caller.tenant_id, snapshot.layer)
                held = _Held(snapshot, source)
        return msgspec.json.encode(held)

    backend.peers.handlers[_TOPIC] = answer
