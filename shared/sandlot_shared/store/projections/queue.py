"""The operations that wait for a worker, and the limit on how many one tenant may have.

Demands that need the same of a worker have the same *shape*. If the oldest of a shape does not
fit, none does, so placement reads only the front of each shape however long the queue is.
"""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Set
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import structlog

from sandlot_shared.domain.placement import Account, Demand, Worker
from sandlot_shared.store.config import quotas
from sandlot_shared.store.database import Store
from sandlot_shared.store.state import workers
from sandlot_shared.store.statements import Statement

log = structlog.get_logger()

TABLES = ("queue", "planned_children")

# How many demands of one shape a view holds.
DEPTH = 16
# How many of one tenant's shapes a view holds, chosen at random, besides that of its oldest demand.
MOST_SHAPES = 8

_VIEW = f"""
    WITH waiting AS (SELECT * FROM queue_fronts($1, {MOST_SHAPES}, {DEPTH}, $2))
    SELECT
        ARRAY(SELECT demand FROM waiting),
        ARRAY(SELECT worker FROM ({workers.ALL}) AS worker),
        ARRAY(
            SELECT account FROM ({quotas.ALL}) AS account
            WHERE id = ANY(ARRAY(SELECT tenant_id FROM waiting))
        )
    WHERE EXISTS (SELECT FROM waiting)
"""
_decode = msgspec.json.Decoder(Demand).decode


class View(NamedTuple):
    """All that a round of placement looks at."""

    waiting: list[Demand]
    fleet: dict[str, Worker]
    accounts: dict[str, Account]
    """By tenant, for the tenants in `waiting`."""


def rows(before: Demand | None, after: Demand | None) -> list[Statement]:
    """Replace one target's demand. A target has one at most, since its operations run in order."""
    if after is None:
        leave = "DELETE FROM queue WHERE target_id = $1"
        return [Statement(leave, (before.target_id,))] if before else []
    if after == before:
        return []
    join = """
        INSERT INTO queue (target_id, tenant_id, shape, requested_at, deadline, demand)
        VALUES ($1, $2, $3, $4, $5, $6)
        ON CONFLICT (target_id) DO UPDATE SET
            (shape, requested_at, deadline, demand) = ($3, $4, $5, $6)
    """
    keys = (after.target_id, after.tenant_id, _shape(after))
    return [Statement(join, (*keys, after.requested_at, after.deadline, after))]


def planned_rows(tenant_id: str, before: Set[str], after: Set[str]) -> list[Statement]:
    """Hold places for sandboxes that a fork has yet to create, given by their ids."""
    statements = []
    if added := after - before:
        hold = "INSERT INTO planned_children (id, tenant_id) SELECT unnest($1::text[]), $2"
        statements.append(Statement(hold, (sorted(added), tenant_id)))
    if removed := before - after:
        release = "DELETE FROM planned_children WHERE id = ANY($1)"
        statements.append(Statement(release, (sorted(removed),)))
    return statements


def limit_guard(tenant_id: str, places: int, limit: int) -> Statement:
    """A boolean SQL expression that violates the constraint `queue_full` if the places do not fit.

    It must be evaluated before the same append's `rows` and `planned_rows` are written.
    """
    return Statement("check_queue($1, $2, $3)", (tenant_id, places, limit))


async def view(store: Store) -> View:
    """One round trip. The view is empty if nothing waits."""
    found = await store.pool.fetchrow(_VIEW, secrets.token_hex(4), datetime.now(UTC))
    documents, fleet, accounts = found or ([], [], [])
    waiting = []
    for document in documents:
        try:
            waiting.append(_decode(document))
        except msgspec.DecodeError as error:
            log.error("passed over a demand that does not decode", error=str(error))
    return View(
        waiting,
        {row[0]: workers.from_row(row) for row in fleet},
        defaultdict(Account, {row[0]: quotas.from_row(row) for row in accounts}),
    )


async def count_waiting(store: Store) -> int:
    return int(await store.pool.fetchval("SELECT count(*) FROM queue"))


def _shape(demand: Demand) -> str:
    """A hash, so that a random starting point among a tenant's shapes favours none of them."""
    size, origin, disk = demand.size, demand.origin, demand.left_disk
    needs: list[object] = [size.cpus, size.memory_mib, size.disk_mib, demand.template]
    needs += [demand.is_rescue, demand.disk_is_counted]
    needs += [disk and disk.worker_id, disk and disk.may_leave]
    if origin:
        capture = origin.capture
        needs += [origin.memory, capture.architecture, capture.compatibility, capture.cpu_features]
    return hashlib.sha256(msgspec.json.format(msgspec.json.encode(needs), indent=0)).hexdigest()
