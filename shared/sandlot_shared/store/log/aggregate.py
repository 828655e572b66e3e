"""What the log must know of a kind of resource, to append to its streams and to rebuild them."""

from abc import ABC, abstractmethod
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from sandlot_shared.domain.decider import Decision, R
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.events import Event
from sandlot_shared.domain.placement import Demand, Reservation
from sandlot_shared.store.statements import Statement

if TYPE_CHECKING:
    from sandlot_shared.store.database import Store


class Aggregate(ABC, Generic[R]):
    """A pure decider, with the table that holds the present state of each of its streams.

    A new kind of resource is a subclass and a line in `connect.AGGREGATES`. Its operations,
    its use of layers, its place in the queue and its capacity are then kept for it.
    """

    kind: ClassVar[str]
    """The prefix of its ids."""
    tables: ClassVar[tuple[str, ...]]
    """The tables that `rows` fills, which a rebuild empties first."""

    @abstractmethod
    async def load(self, store: "Store", resource_id: str) -> R | None:
        """None if the stream has no events yet."""

    @abstractmethod
    async def decide(
        self, store: "Store", state: R | None, command: Any, now: datetime
    ) -> Decision:
        """Calls the pure `decide`, after reading any further argument that it takes."""

    @abstractmethod
    def evolve(self, state: R | None, event: Event, at: datetime) -> R: ...

    @abstractmethod
    def rows(self, before: R | None, after: R) -> list[Statement]:
        """The writes that bring its tables from one state to the next. No two touch one row."""

    def explain(self, constraint: str | None, state: R) -> RequestError | None:
        """The error for a caller whose request has violated a constraint of its tables."""
        return None

    def demand(self, state: R) -> Demand | None:
        """What it needs of a worker, while it waits for one."""
        return None

    def reservation(self, state: R) -> Reservation | None:
        """The capacity that it holds."""
        return None

    def places_wanted(self, before: R | None, after: R) -> int:
        """How many places in its tenant's queue this change takes."""
        return int(bool(self.demand(after)) and not (before and self.demand(before)))
