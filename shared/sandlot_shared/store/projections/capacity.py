"""The slots, memory and disk that are reserved on each worker and of each tenant's quota.

A worker has one row. A tenant has a row for each *stripe*, and each connection writes only one of
them, so that the tenant's placements do not wait for each other. Its use is their sum.
"""

from collections import defaultdict

from msgspec import Struct

from sandlot_shared.domain.placement import Reservation
from sandlot_shared.store.statements import Statement, for_rows

TABLES = ("capacity",)

_STRIPES = 64
_CHANGES = """jsonb_to_recordset($1) AS change (
    holder text, slots integer, memory_mib bigint, disk_mib bigint, is_checked boolean
)"""
# Every statement locks the holders in the same order, so that two cannot deadlock.
_ADD = f"""
    INSERT INTO capacity (holder, stripe, slots_used, memory_used_mib, disk_used_mib)
    SELECT holder,
        CASE WHEN starts_with(holder, 'worker ') THEN 0 ELSE pg_backend_pid() % {_STRIPES} END,
        sum(slots), sum(memory_mib), sum(disk_mib)
    FROM {_CHANGES} GROUP BY holder ORDER BY holder DESC
    ON CONFLICT (holder, stripe) DO UPDATE SET
        slots_used = capacity.slots_used + excluded.slots_used,
        memory_used_mib = capacity.memory_used_mib + excluded.memory_used_mib,
        disk_used_mib = capacity.disk_used_mib + excluded.disk_used_mib
    RETURNING CASE WHEN holder IN (SELECT change.holder FROM {_CHANGES} WHERE is_checked)
        THEN check_capacity(capacity, $1) END
"""


class _Change(Struct):
    holder: str
    slots: int
    memory_mib: int
    disk_mib: int
    is_checked: bool


class Overbooked(Exception):
    """The worker or the tenant's quota filled up between the choice and its transaction."""


def rows(
    before: Reservation | None, after: Reservation | None, *, check: bool = True
) -> list[Statement]:
    """Give back one reservation and take another.

    The statement violates the constraint `overbooked` if it passes a limit that `after` checks.
    Its locks are what keeps two placements from sharing a slot. A rebuild turns `check` off,
    because a limit may have been lowered since the VM was placed.
    """
    if before == after:
        return []
    totals: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for sign, reservation in (-1, before), (1, after):
        for holder, amounts in _amounts(reservation).items():
            totals[holder] = [x + sign * y for x, y in zip(totals[holder], amounts, strict=True)]
    checked = []
    if check and after and after.worker_id:
        if after.checks_worker:
            checked.append(f"worker {after.worker_id}")
        if after.checks_quota:
            checked.append(f"tenant {after.tenant_id}")
    changes = [
        _Change(holder, slots, memory_mib, disk_mib, holder in checked)
        for holder, (slots, memory_mib, disk_mib) in totals.items()
        if slots or memory_mib or disk_mib
    ]
    return [for_rows(_ADD, changes)] if changes else []


def _amounts(reservation: Reservation | None) -> dict[str, tuple[int, int, int]]:
    """Slots, memory and disk, by holder."""
    if reservation is None:
        return {}
    size, tenant = reservation.size, f"tenant {reservation.tenant_id}"
    if reservation.worker_id is None:
        return {tenant: (0, 0, size.disk_mib)}
    whole = (1, size.memory_mib, size.disk_mib)
    return {f"worker {reservation.worker_id}": whole, tenant: whole}
