"""Builds paged queries: optional filters, and a limit on a page's bytes inside PostgreSQL."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TypeVar

import asyncpg

T = TypeVar("T")


class Batch(list[T]):
    """One page of a list. Even a page with fewer items than the limit may have more after it."""

    def __init__(self, items: Iterable[T], has_more: bool) -> None:
        super().__init__(items)
        self.has_more = has_more


def within_bytes(query: str, order: str, column: str, max_bytes: int) -> str:
    """Wraps `query`, which is sorted by `order`, to stop one row after `max_bytes` of `column`.

    PostgreSQL computes a WITH query only as far as it is read, so it never unpacks the other rows.
    """
    return f"""
        WITH sized AS MATERIALIZED (
            SELECT *, row_number() OVER so_far AS row_count,
                sum(octet_length({column}::text)) OVER so_far <= {max_bytes:d} AS fits
            FROM ({query}) AS unsized WINDOW so_far AS (ORDER BY {order} ROWS UNBOUNDED PRECEDING)
        )
        SELECT * FROM sized LIMIT (SELECT greatest(row_count, 2) FROM sized WHERE NOT fits LIMIT 1)
    """


def batch_of(
    rows: Sequence[asyncpg.Record], limit: int, decode: Callable[[asyncpg.Record], T]
) -> Batch[T]:
    """Makes a page from the rows of a query for `limit + 1`.

    The first row is kept whatever its size, so that a reader always makes progress.
    """
    kept = [*rows[:1], *(row for row in rows[1:limit] if row.get("fits", True))]
    return Batch(map(decode, kept), len(kept) < len(rows))


class Conditions:
    """Leaves absent filters out of the SQL, so that each combination gets a plan of its own."""

    def __init__(self) -> None:
        self.values: list[object] = []
        self._clauses: list[str] = []

    def add(self, clause: str, *values: object) -> None:
        """Each `{}` stands for a value. The clause is dropped if any of them is None."""
        if all(value is not None for value in values):
            places = (f"${len(self.values) + number}" for number, _ in enumerate(values, 1))
            self._clauses.append(clause.format(*places))
            self.values.extend(values)

    def page(
        self, last: tuple[datetime, str] | None, limit: int, oldest_first: bool = False
    ) -> str:
        """The clause for a page. `last` is the creation time and id of the last page's last."""
        beyond, order = (">", "ASC") if oldest_first else ("<", "DESC")
        if last:
            self.add(f"(created_at, id) {beyond} ({{}}, {{}})", *last)
        return f"{self} ORDER BY created_at {order}, id {order} LIMIT {limit:d}"

    def __str__(self) -> str:
        return " AND ".join(self._clauses)
