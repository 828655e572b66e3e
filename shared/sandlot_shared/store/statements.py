"""Statements as values, so that several can share one round trip."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

_PARAMETER = re.compile(r"\$(\d+)")


class Statement(NamedTuple):
    text: str
    values: Sequence[object]


def as_one(statements: Sequence[Statement]) -> Statement:
    """The first runs first, so its error is the one raised. The others run in no set order.

    None sees what another writes, so each needs its own table.
    """
    text = _joined(tuple((each.text, len(each.values)) for each in statements))
    return Statement(text, list(chain.from_iterable(each.values for each in statements)))


def then_call(statements: Sequence[Statement], call: Statement) -> Statement:
    """Like `as_one`, and selects from a volatile function, which sees what the first wrote."""
    first, *others = statements
    select = f"SELECT * FROM {call.text} WHERE (SELECT count(*) FROM part_0) > 0"
    counted = Statement(f"{first.text} RETURNING 1", first.values)
    return as_one([Statement(select, call.values), counted, *others])


@cache
def _joined(statements: tuple[tuple[str, int], ...]) -> str:
    texts, taken = [], 0
    for text, count in statements:
        texts.append(_renumbered(text, taken))
        taken += count
    main, *others = texts
    parts = ", ".join(f"part_{number} AS ({text})" for number, text in enumerate(others))
    return f"WITH {parts} {main}" if others else main


def _renumbered(text: str, by: int) -> str:
    return _PARAMETER.sub(lambda found: f"${int(found[1]) + by}", text)
