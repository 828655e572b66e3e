"""Tells whether new sandboxes would start without waiting for others to end."""

from collections.abc import Mapping, Sequence

from sandlot_shared.domain.placement import (
    Account,
    Demand,
    NoRoom,
    Worker,
    after_placing,
    over_quota,
    place,
)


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
