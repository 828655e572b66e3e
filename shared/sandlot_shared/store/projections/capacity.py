"""The slots, memory and disk that are reserved on each worker and of each tenant's quota."""

from collections import defaultdict

from sandlot_shared.domain.placement import Reservation
from sandlot_shared.store.statements import Statement

TABLES = ("capacity",)

_ADD = """
    INSERT INTO capacity (holder, slots_used, memory_used_mib, disk_used_mib)
    SELECT * FROM unnest($1::text[], $2::integer[], $3::bigint[], $4::bigint[])
    ON CONFLICT (holder) DO UPDATE SET
        slots_used = capacity.slots_used + excluded.slots_used,
        memory_used_mib = capacity.memory_used_mib + excluded.memory_used_mib,
        disk_used_mib = capacity.disk_used_mib + excluded.disk_used_mib
    RETURNING CASE WHEN holder = ANY($5) THEN check_capacity(capacity) END
"""


class Overbooked(Exception):
    """The worker or the tenant's quota filled up between the choice and its transaction."""


def rows(
    before: Reservation | None, after: Reservation | None, *, check: bool = True
) -> list[Statement]:
    """Give back one reservation and take another.

    The statement violates the constraint `overbooked` if it passes a limit that `after` checks.
    Its row locks are what keeps two placements from sharing a slot. A rebuild turns `check` off,
    because a limit may have been lowered since the VM was placed.
    """
    totals = defaultdict[str, list[int]](lambda: [0, 0, 0])
    for sign, reservation in (-1, before), (1, after):
        for holder, amounts in _amounts(reservation).items():
            totals[holder] = [x + sign * y for x, y in zip(totals[holder], amounts, strict=True)]
    # Every append locks the holders in the same order, so that two appends cannot deadlock.
    holders = sorted((holder for holder, total in totals.items() if any(total)), reverse=True)
    if not holders:
        return []
    checked = []
    if check and after and after.worker_id:
        if after.checks_worker:
            checked.append(f"worker {after.worker_id}")
        if after.checks_quota:
            checked.append(f"tenant {after.tenant_id}")
    columns = zip(*(totals[holder] for holder in holders), strict=True)
    return [Statement(_ADD, (holders, *map(list, columns), checked))]


def _amounts(reservation: Reservation | None) -> dict[str, tuple[int, int, int]]:
    """Slots, memory and disk, by holder."""
    if reservation is None:
        return {}
    size, tenant = reservation.size, f"tenant {reservation.tenant_id}"
    if reservation.worker_id is None:
        return {tenant: (0, 0, size.disk_mib)}
    whole = (1, size.memory_mib, size.disk_mib)
    return {f"worker {reservation.worker_id}": whole, tenant: whole}
