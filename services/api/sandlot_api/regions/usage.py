"""Adds up what a tenant has used in several regions. Each meters its own."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from itertools import chain, groupby
from operator import attrgetter
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from sandlot_api.http import inputs
from sandlot_api.http.caller import Backend
from sandlot_api.regions.peers import Unreachable
from sandlot_shared.protocol import wire
from sandlot_shared.store.config import confinement
from sandlot_shared.store.log import history
from sandlot_shared.store.log.usage import Part, parts_of, usage_of

F = TypeVar("F", bound=wire.UsageFigures)

_TOPIC = "usage"


class Query(msgspec.Struct, frozen=True):
    tenant_id: str
    since: datetime
    until: datetime
    part_limit: int = 0
    metadata_key: str | None = None
    after: str = ""


Report = tuple[wire.Usage, list[Part]]


async def regions_for(
    backend: Backend, tenant_id: str, wanted: str, *, even_outside: bool = False
) -> list[str]:
    """`wanted` is `all`, or names with commas between.

    A region that the tenant may not use is told of no other's usage. It is asked for its own only
    with `even_outside`, which is for a query that holds nothing of the tenant's.
    """
    here = backend.peers.region
    known = [here, *backend.peers.others]
    allowed = await confinement.allowed(backend.store, tenant_id, known)
    possible = [here] if here not in allowed else known if even_outside else allowed
    if wanted == "all":
        return possible
    named = list(dict.fromkeys(wanted.split(",")))
    if others := set(named) - set(possible):
        raise inputs.invalid("regions", f"{min(others)} is not among {', '.join(possible)}")
    return named


async def add_up(backend: Backend, query: Query, regions: Sequence[str]) -> Report:
    """Each region gives its first parts, so the first of the merged ones are whole."""

    async def ask(region: str) -> Report | None:
        if region == backend.peers.region:
            return await _report(backend, query)
        try:
            question = msgspec.json.encode((backend.peers.region, query))
            answer = await backend.peers.ask(region, _TOPIC, question)
        except Unreachable:
            return None
        return msgspec.json.decode(answer, type=Report | None)

    answers = dict(zip(regions, await asyncio.gather(*map(ask, regions)), strict=True))
    reports = [each for each in answers.values() if each]
    total = wire.Usage(
        since=query.since,
        until=query.until,
        cpu_seconds_are_whole=all(each.cpu_seconds_are_whole for each, _ in reports),
        unreachable_regions=[region for region, each in answers.items() if each is None],
    )
    parts, place_of = [], attrgetter("place")
    in_order = sorted(chain.from_iterable(each for _, each in reports), key=place_of)
    for place, same in groupby(in_order, place_of):
        figures = [each.usage for each in same]
        parts.append(Part(place, _sum(figures[0], figures)))
    return _sum(total, [each for each, _ in reports]), parts[: query.part_limit]


def serve(backend: Backend) -> None:
    async def answer(question: bytes) -> bytes:
        asker, query = msgspec.json.decode(question, type=tuple[str, Query])
        may_know = await confinement.allowed(backend.store, query.tenant_id, [asker])
        return msgspec.json.encode(await _report(backend, query) if may_know else None)

    backend.peers.handlers[_TOPIC] = answer


async def _report(backend: Backend, query: Query) -> Report:
    store, tenant_id = backend.store, query.tenant_id
    await history.number_committed(store, tenant_id)
    # A report can hold a database connection for long, so only a few run at once.
    async with backend.usage_turns[tenant_id], backend.usage_reports:
        total = await usage_of(store, tenant_id, query.since, query.until)
        if not query.part_limit:
            return total, []
        return total, await parts_of(
            store, tenant_id, total, query.metadata_key, after=query.after, limit=query.part_limit
        )


def _sum(into: F, figures: Sequence[wire.UsageFigures]) -> F:
    fields = wire.UsageFigures.__struct_fields__
    return replace(into, **{f: round(sum(getattr(e, f) for e in figures), 9) for f in fields})
