"""The workers as placement has read them, with what it has placed on them since."""

import math
import time
from collections.abc import Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace

from sandlot_shared.domain.placement import Demand, NoRoom, Worker, after_placing, place
from sandlot_shared.store import Store
from sandlot_shared.store.state import workers

_RECENT_S = 0.2
_SMALLEST_BLOCK = 8


class FleetView:
    """Chooses as `place` would among all workers, without asking it about all for each demand.

    The workers are in blocks, each of which remembers its choice for demands that are alike. A
    placement makes only its own block choose again, and the blocks' choices then compete.
    """

    def __init__(self, store: Store, fleet: Sequence[Worker]) -> None:
        self._store = store
        self._read_at = time.monotonic()
        size = max(math.isqrt(len(fleet)), _SMALLEST_BLOCK)
        self._blocks = [list(fleet[at : at + size]) for at in range(0, len(fleet), size)]
        self._places = {each.id: divmod(number, size) for number, each in enumerate(fleet)}
        self._choices: list[dict[bytes, Worker | NoRoom]] = [{} for _ in self._blocks]
        self._refusals: dict[bytes, NoRoom] = {}
        self._holders: dict[str, set[str]] = {}

    @property
    def is_recent(self) -> bool:
        return time.monotonic() < self._read_at + _RECENT_S

    async def reserve(self, demand: Demand) -> Worker | NoRoom:
        """Chooses a worker, and counts the demand as placed there."""
        needs = _needs(demand)
        choice = self._refusals.get(needs) or await self._choose(demand, needs)
        if isinstance(choice, NoRoom):
            self._refusals[needs] = choice
        else:
            block, number = self._places[choice.id]
            self._blocks[block][number] = after_placing(choice, demand)
            self._choices[block].clear()
            self._refusals.clear()
        return choice

    async def _choose(self, demand: Demand, needs: bytes) -> Worker | NoRoom:
        holders, finalists = await self._holders_for(demand), []
        # A demand with a left disk or a VM depends on that worker, which the other blocks lack.
        if len(self._blocks) > 1 and not (demand.left_disk or demand.holding):
            for block, choices in zip(self._blocks, self._choices, strict=True):
                if needs not in choices:
                    choices[needs] = place(demand, block, holders)
                if isinstance(choice := choices[needs], Worker):
                    finalists.append(choice)
        # A refusal counts the obstacles of all workers.
        candidates = finalists or [each for block in self._blocks for each in block]
        return place(demand, candidates, holders)

    async def _holders_for(self, demand: Demand) -> set[str]:
        """Asking who has the layer costs a round trip, so it is done only if there is a choice."""
        if demand.origin is None or len(self._places) < 2:
            return set()
        if (layer_id := demand.origin.layer_id) not in self._holders:
            self._holders[layer_id] = await workers.with_layer(self._store, layer_id)
        return self._holders[layer_id]


def _needs(demand: Demand) -> bytes:
    """The demand without what only tells it from others of its kind."""
    nameless = replace(demand, target_id="", operation_id="", traceparent=None)
    return msgspec.json.encode(replace(nameless, requested_at=datetime.min, deadline=datetime.min))
