"""A WHERE clause of optional filters."""

from datetime import datetime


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

    def newest_first(self, before: tuple[datetime, str] | None, limit: int) -> str:
        """The clause for a page. `before` is the creation time and id of the last page's last."""
        if before:
            self.add("(created_at, id) < ({}, {})", *before)
        return f"{self} ORDER BY created_at DESC, id DESC LIMIT {limit:d}"

    def __str__(self) -> str:
        return " AND ".join(self._clauses)
