"""The handle through which a process uses its region's database."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import asyncpg

from sandlot_shared.domain.events import Recorded
from sandlot_shared.store.log.aggregate import Aggregate
from sandlot_shared.store.pool import Pool

# What a server that is down, starting or stopping raises.
OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)


class Publisher(Protocol):
    async def publish(self, recorded: Sequence[Recorded]) -> None:
        """Send committed events to the bus. It neither raises nor waits for the bus."""


@dataclass
class Store:
    pool: Pool
    region: str
    database_id: str
    aggregates: Mapping[str, Aggregate[Any]]
    """The kinds of resource, by the prefix of their ids."""
    publisher: Publisher | None = None
    """Without one, as in the admin tools, the relay publishes the events within a second."""
    queue_limit: int | None = None
    """In a process that takes callers' requests: how many sandboxes a tenant may have waiting."""
    groupers: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """A `Grouper` for each kind of statement that concurrent callers share."""

    async def close(self) -> None:
        await self.pool.close()
