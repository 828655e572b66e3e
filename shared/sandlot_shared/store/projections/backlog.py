"""The whole queue in brief, with the capacity that it will take: what tells if a region is full."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from sandlot_shared.domain.batch import Batch
from sandlot_shared.domain.placement import Account, Demand, Worker
from sandlot_shared.domain.room import demand_for
from sandlot_shared.store.config import quotas
from sandlot_shared.store.database import Store
from sandlot_shared.store.state import workers

# One statement, so that a demand which is being placed counts exactly once.
_VIEW = f"""
    WITH shapes AS (
        SELECT tenant_id, min(target_id) AS sample, count(*) AS count, min(requested_at) AS since
        FROM queue GROUP BY tenant_id, shape
    ), running AS (SELECT tenant_id, document FROM batches WHERE is_running)
    SELECT
        ARRAY(SELECT (demand, count) FROM shapes JOIN queue ON target_id = sample ORDER BY since),
        ARRAY(SELECT worker FROM ({workers.ALL}) AS worker),
        ARRAY(
            SELECT account FROM ({quotas.ALL}) AS account
            WHERE id = ANY(
                ARRAY(SELECT tenant_id FROM shapes UNION SELECT tenant_id FROM running) || $1::text
            )
        ),
        ARRAY(SELECT document FROM running),
        ARRAY(SELECT id FROM planned_children)
"""


class View(NamedTuple):
    waiting: list[tuple[Demand, int]]
    """One demand of each tenant and shape, with how many there are, or a batch has yet to add."""
    fleet: list[Worker]
    accounts: dict[str, Account]


async def view(store: Store, tenant_id: str) -> View:
    """It has the accounts of those who wait, and of this tenant."""
    row = await store.pool.fetchrow(_VIEW, tenant_id)
    assert row is not None
    queued, fleet, accounts, batches, planned = row
    waiting = [(msgspec.json.decode(demand, type=Demand), count) for demand, count in queued]
    for batch in (msgspec.json.decode(each, type=Batch) for each in batches):
        if options := batch.options:
            at = batch.operations[0].requested_at
            demand = demand_for(batch.tenant_id, options.child_spec, options.create, at)
            waiting.append((demand, len(set(options.children).intersection(planned))))
    return View(
        waiting,
        [workers.from_row(row) for row in fleet],
        defaultdict(Account, {row[0]: quotas.from_row(row) for row in accounts}),
    )


@asynccontextmanager
async def turn(store: Store) -> AsyncIterator[None]:
    """A lock among the region's apis. It holds a connection, so each must queue for it first."""
    async with store.pool.acquire() as connection, connection.transaction():
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('sandlot.room'))")
        yield
