"""Statements as values, so that several can share one round trip."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

_PARAMETER = re.compile(r"\$(\d+)")
# Matches any text of the JSON array `$1`.
ANY_ROW = "ANY(ARRAY(SELECT jsonb_array_elements_text($1)))"


class Statement(NamedTuple):
    text: str
    values: Sequence[object]


class Rows(Statement):
    """A statement whose only value is a list of rows, which it reads as the JSON array `$1`.

    It does for the joined rows of several appends what it would do for each, so they can share it.
    """


def for_rows(text: str, rows: Sequence[object]) -> Rows:
    return Rows(text, (rows,))


def as_one(statements: Sequence[Statement]) -> Statement:
    """The first runs first, so its error is the one raised. The others run in no set order.

    None sees what another writes, so no two may write the same row.
    """
    text = _joined(tuple((each.text, len(each.values)) for each in statements))
    return Statement(text, list(chain.from_iterable(each.values for each in statements)))


def guarded(statement: Statement, guards: Sequence[Statement]) -> Statement:
    """Puts conditions in place of `{guards}`. Each is a subquery, so it is evaluated once."""
    conditions, values = ["true"], list(statement.values)
    for guard in guards:
        conditions.append(f"(SELECT {_renumbered(guard.text, len(values))})")
        values += guard.values
    return Statement(statement.text.format(guards=" AND ".join(conditions)), values)


def if_changed(change: Statement, insert: Statement) -> Statement:
    """Returns the rows of `change`, and runs `insert` after it if there are any.

    `insert` is an INSERT from a SELECT that has no WHERE.
    """
    then = f"{_renumbered(insert.text, len(change.values))} WHERE EXISTS (SELECT FROM changed)"
    text = f"WITH changed AS ({change.text}), inserted AS ({then}) SELECT * FROM changed"
    return Statement(text, [*change.values, *insert.values])


@cache
def _joined(statements: tuple[tuple[str, int], ...]) -> str:
    texts, taken = [], 0
    for text, count in statements:
        texts.append(_renumbered(text, taken))
        taken += count
    main, *others = texts
    parts = ", ".join(f"part_{number} AS ({text})" for number, text in enumerate(others))
    if not others:
        return main
    # PostgreSQL takes statements that write only in the outermost WITH.
    return f"WITH {parts}, {main[5:]}" if main.startswith("WITH ") else f"WITH {parts} {main}"


@cache
def _renumbered(text: str, by: int) -> str:
    return _PARAMETER.sub(lambda found: f"${int(found[1]) + by}", text)
