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
