"""Decides how many clones of each template to keep ready. Pure: the time is an argument."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from sandlot_shared.domain.sizes import Size

# About the longest that a refill takes. A pool must hold the creates of one such period.
_PERIOD_S = 5
# A level of demand counts once this many periods have reached it, so a lone burst gets no pool.
_RECURRENCES = 3


class BuiltIn(NamedTuple):
    template: str
    size: Size


# The built-in templates serve all tenants, and together have the share of one.
ALL_TENANTS = ""
# A tenant's template is named by its layer's id.
Kind = str | BuiltIn
# The clones that each party wants. A party is a tenant, or a pool that has a set size.
_Wishes = Mapping[Hashable, Mapping[Kind, int]]


class PoolSizer:
    """Gives a pool to each template that has a steady stream of creates, and none of a set size."""

    def __init__(self, max_size: int, max_memory_mib: int, window_s: float) -> None:
        self._max_size = max_size
        self._max_room = max_memory_mib // Size().memory_mib
        self._periods = math.ceil(window_s / _PERIOD_S)
        # By period, and then by tenant and kind.
        self._creates = defaultdict[int, Counter[tuple[str, Kind]]](Counter)

    def count_create(self, tenant_id: str, kind: Kind, now: float) -> None:
        self._creates[int(now // _PERIOD_S)][tenant_id, kind] += 1

    def targets(
        self,
        set_sizes: Mapping[str, int],
        size_of: Callable[[Kind], Size | None],
        room: int,
        now: float,
    ) -> Counter[Kind]:
        """`room` counts clones of the default size. `size_of` is None for what has no clones."""
        demand = {key: n for key, n in self._demand(now).items() if key[1] not in set_sizes}
        sizes = {kind: size_of(kind) for kind in (*set_sizes, *(kind for _, kind in demand))}
        costs = {
            kind: math.ceil(size.memory_mib / Size().memory_mib)
            for kind, size in sizes.items()
            if size
        }
        by_tenant = defaultdict[Hashable, dict[Kind, int]](dict)
        for (tenant_id, kind), count in sorted(demand.items(), key=lambda each: each[0][0]):
            by_tenant[tenant_id][kind] = count
        wishes: dict[Hashable, Mapping[Kind, int]] = {
            ("set", layer_id): {layer_id: set_sizes[layer_id]} for layer_id in sorted(set_sizes)
        }
        wishes |= _share(by_tenant, costs, self._max_room)
        return sum(_share(wishes, costs, room).values(), Counter[Kind]())

    def _demand(self, now: float) -> dict[tuple[str, Kind], int]:
        for period in list(self._creates):
            if period < now // _PERIOD_S - self._periods:
                del self._creates[period]
        counts = defaultdict[tuple[str, Kind], list[int]](list)
        for creates in self._creates.values():
            for key, count in creates.items():
                counts[key].append(count)
        # The one clone more is for creates that come closer together than they have so far.
        return {
            key: min(sorted(each)[-_RECURRENCES] + 1, self._max_size)
            for key, each in counts.items()
            if len(each) >= _RECURRENCES
        }


def _share(wishes: _Wishes, costs: Mapping[Kind, int], room: int) -> dict[Hashable, Counter[Kind]]:
    """Gives clone after clone to the party that has the least, and there to its smallest pool."""
    given = {party: Counter[Kind]() for party in wishes}
    spent = dict.fromkeys(wishes, 0)
    while spent:
        party = min(spent, key=spent.__getitem__)
        wanted, has = wishes[party], given[party]
        fitting = [k for k in wanted if has[k] < wanted[k] and costs.get(k, math.inf) <= room]
        if fitting:
            kind = min(fitting, key=lambda each: (has[each], -wanted[each]))
            has[kind] += 1
            spent[party] += costs[kind]
            room -= costs[kind]
        else:
            del spent[party]
    return given
