"""Tells whether new sandboxes would start without waiting for others to end."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from sandlot_shared.domain.events import CreateOptions, Spec
from sandlot_shared.domain.placement import (
    Account,
    Demand,
    NoRoom,
    Origin,
    Worker,
    after_placing,
    over_quota,
    place,
)
from sandlot_shared.domain.sandbox.capacity import built_in_template


def demand_for(tenant_id: str, spec: Spec, options: CreateOptions, now: datetime) -> Demand:
    """What a sandbox that does not exist yet will ask of a worker."""
    layer = options.origin
    origin = Origin(layer.id, layer.worker_id, layer.capture, options.memory) if layer else None
    return Demand("", "", tenant_id, spec.size, now, now, origin, built_in_template(spec))


def shortage(
    demand: Demand,
    count: int,
    waiting: Sequence[tuple[Demand, int]],
    fleet: Sequence[Worker],
    accounts: Mapping[str, Account],
) -> str | None:
    """Why `count` such demands would not all fit, once all of `waiting` that fits is placed."""
    workers, held = list(fleet), dict(accounts)

    def fill(demand: Demand, count: int) -> NoRoom | None:
        index, tenant_id = 0, demand.tenant_id
        for _ in range(count):
            if refusal := over_quota(demand, held.setdefault(tenant_id, Account())):
                return refusal
            # The workers fill in order, so each is passed only once.
            while index < len(workers) and isinstance(place(demand, [workers[index]]), NoRoom):
                index += 1
            if index == len(workers):
                nowhere = place(demand, workers)
                assert isinstance(nowhere, NoRoom)
                return nowhere
            workers[index] = after_placing(workers[index], demand)
            held[tenant_id] = after_placing(held[tenant_id], demand)
        return None

    for earlier, number in waiting:
        fill(earlier, number)
    refusal = fill(demand, count)
    return refusal.failure.message if refusal else None
