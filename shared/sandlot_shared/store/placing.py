"""All that a placement looks at, in one round trip."""

from collections import defaultdict
from typing import NamedTuple

from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.placement import Account, Worker
from sandlot_shared.store import quotas, sandboxes, workers
from sandlot_shared.store.database import Store

_QUERY = f"""
    WITH waiting AS (SELECT tenant_id, document FROM sandboxes WHERE waiting_since IS NOT NULL)
    SELECT
        ARRAY(SELECT document FROM waiting),
        ARRAY(SELECT worker FROM ({workers.ALL}) AS worker),
        ARRAY(
            SELECT account FROM ({quotas.ALL}) AS account
            WHERE id = ANY(ARRAY(SELECT tenant_id FROM waiting))
        )
    WHERE EXISTS (SELECT FROM waiting)
"""


class View(NamedTuple):
    waiting: list[Sandbox]
    fleet: dict[str, Worker]
    accounts: dict[str, Account]
    """Of the tenants that have a sandbox waiting."""


async def view(store: Store) -> View:
    """Empty if nothing waits."""
    waiting, fleet, accounts = await store.pool.fetchrow(_QUERY) or ([], [], [])
    return View(
        [sandboxes.decode(each) for each in waiting],
        {row[0]: workers.from_row(row) for row in fleet},
        defaultdict(Account, {row[0]: quotas.from_row(row) for row in accounts}),
    )
