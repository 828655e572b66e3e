"""The operations that wait for a worker, and the limit on how many one tenant may have.

Demands that need the same of a worker have the same *shape*. If the oldest of a shape does not
fit, none does, so placement reads only the front of each shape however long the queue is.
"""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
import structlog

from sandlot_shared.domain.placement import Account, Demand, Worker
from sandlot_shared.store.config import quotas
from sandlot_shared.store.database import Store
from sandlot_shared.store.state import workers
from sandlot_shared.store.statements import ANY_ROW, Statement, for_rows

log = structlog.get_logger()

TABLES = ("queue", "planned_children")

# How many demands of one shape a view holds, unless its reader asks for another depth.
DEPTH = 16
# How many of one tenant's shapes a view holds, chosen at random, besides that of its oldest demand.
MOST_SHAPES = 8

_VIEW = f"""
    WITH waiting AS (SELECT * FROM queue_fronts($1, {MOST_SHAPES}, {DEPTH}, $2, $3, $4))
    SELECT
        ARRAY(SELECT demand FROM waiting),
        ARRAY(SELECT worker FROM ({workers.ALL}) AS worker WHERE $5),
        ARRAY(
            SELECT account FROM ({quotas.ALL}) AS account
            WHERE id = ANY(ARRAY(SELECT tenant_id FROM waiting))
        )
    WHERE EXISTS (SELECT FROM waiting)
"""
_JOIN = """
    INSERT INTO queue (target_id, tenant_id, shape, requested_at, deadline, demand)
    SELECT demand->>'target_id', demand->>'tenant_id', shape,
        (demand->>'requested_at')::timestamptz, (demand->>'deadline')::timestamptz, demand
    FROM jsonb_to_recordset($1) AS item (shape text, demand jsonb)
    ON CONFLICT (target_id) DO UPDATE SET (shape, requested_at, deadline, demand)
        = (excluded.shape, excluded.requested_at, excluded.deadline, excluded.demand)
"""
_LEAVE = f"DELETE FROM queue WHERE target_id = {ANY_ROW}"
_CHECK_LIMITS = """
    bool_and(check_queue(tenant_id, places, most)) FROM (
        SELECT item->>0, sum((item->1)::integer)::integer, min((item->2)::integer)
        FROM jsonb_array_elements($1) AS request (item) GROUP BY 1 ORDER BY 1
    ) AS wanted (tenant_id, places, most)
"""
# The commit does not wait for the disk, because a claim that is lost costs only repeated work.
_CLAIM = f"""
    UPDATE queue SET claimed_by = $2, claimed_until = now() + interval '2 s'
    WHERE target_id = ANY(ARRAY(
        SELECT target_id FROM queue
        WHERE target_id = {ANY_ROW} AND (claimed_until < now() OR claimed_by = $2)
        ORDER BY target_id FOR UPDATE
    ))
    RETURNING target_id, set_config('synchronous_commit', 'off', true)
"""
_decode = msgspec.json.Decoder(Demand).decode


class View(NamedTuple):
    """All that a round of placement looks at."""

    waiting: list[Demand]
    fleet: list[Worker]
    accounts: dict[str, Account]
    """By tenant, for the tenants in `waiting`."""


def rows(before: Demand | None, after: Demand | None) -> list[Statement]:
    """Replace one target's demand. A target has one at most, since its operations run in order."""
    if after is None:
        return [for_rows(_LEAVE, [before.target_id])] if before else []
    return [] if after == before else [for_rows(_JOIN, [{"shape": _shape(after), "demand": after}])]


def planned_rows(tenant_id: str, before: Set[str], after: Set[str]) -> list[Statement]:
    """Hold places for sandboxes that a fork or a batch has yet to create, given by their ids."""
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
    return for_rows(_CHECK_LIMITS, [(tenant_id, places, limit)])


async def view(
    store: Store, reader: str = "", depths: Mapping[str, int] | None = None, with_fleet: bool = True
) -> View:
    """One round trip. The view is empty if nothing waits.

    It leaves out what others than `reader` have claimed. `depths` is by tenant.
    """
    values = secrets.token_hex(4), depths or {}, datetime.now(UTC), reader, with_fleet
    found = await store.pool.fetchrow(_VIEW, *values)
    documents, fleet, accounts = found or ([], [], [])
    waiting = []
    for document in documents:
        try:
            waiting.append(_decode(document))
        except msgspec.DecodeError as error:
            log.error("passed over a demand that does not decode", error=str(error))
    return View(
        waiting,
        [workers.from_row(row) for row in fleet],
        defaultdict(Account, {row[0]: quotas.from_row(row) for row in accounts}),
    )


async def claim(store: Store, reader: str, target_ids: Sequence[str]) -> set[str]:
    """Hides these demands from other readers for a moment. Returns those that no other had."""
    return {row[0] for row in await store.pool.fetch(_CLAIM, target_ids, reader)}


async def count_waiting(store: Store) -> int:
    return int(await store.pool.fetchval("SELECT count(*) FROM queue"))


def _shape(demand: Demand) -> str:
    """A hash, so that a random starting point among a tenant's shapes favours none of them."""
    size, origin, disk = demand.size, demand.origin, demand.left_disk
    needs: list[object] = [size.cpus, size.memory_mib, size.disk_mib, demand.template]
    needs += [demand.is_rescue, demand.disk_is_counted]
    needs += [disk and disk.worker_id, disk and disk.may_leave]
    if demand.holding:
        needs.append(demand.holding)
    if demand.volume_mib is not None:
        needs.append("volumes")
    if origin:
        capture = origin.capture
        needs += [origin.memory, capture.architecture, capture.compatibility, capture.cpu_features]
    return hashlib.sha256(msgspec.json.format(msgspec.json.encode(needs), indent=0)).hexdigest()
