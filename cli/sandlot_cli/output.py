"""Prints tables, JSON and warnings. Text from users never reaches a terminal as a control code."""

import json
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from sandlot_shared.runtime.redaction import redact_urls

_COLUMN_GAP = "   "
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_SIZE_UNITS = (("GiB", 1024**3), ("MiB", 1024**2), ("KiB", 1024))


def plain(text: str) -> str:
    """One line, with anything unprintable written as Python would escape it."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def warn(message: str) -> None:
    line = plain(redact_urls(" ".join(message.splitlines())))
    print(f"sandlot: {line}", file=sys.stderr, flush=True)


def print_json(value: object, *, one_line: bool = False) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=None if one_line else 2), flush=True)


def print_table(rows: Iterable[Sequence[str]]) -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell + " " * (room - _width(cell)) for cell, room in zip(row, widths, strict=True)
        )
        print(_COLUMN_GAP.join(padded).rstrip())


def show(
    found: object, json: bool, heading: tuple[str, ...], rows: Sequence[Sequence[str]]
) -> None:
    if json:
        print_json(found)
    else:
        print_table([heading, *rows])


def print_listing(
    found: Sequence[Any],
    heading: tuple[str, ...],
    row: Callable[[Any], Sequence[str]],
    *,
    quiet: bool,
    json: bool,
) -> None:
    """With `quiet`, only their ids."""
    if json:
        print_json([each.id for each in found] if quiet else found)
    else:
        print_table(([each.id] for each in found) if quiet else [heading, *map(row, found)])


def print_fields(record: object) -> None:
    fields = msgspec.to_builtins(record)
    print_table((name, text) for name, value in fields.items() if (text := describe(value)))


def describe(value: object) -> str:
    """A JSON value for people: an object reads `key=value key=value`, without what is empty."""
    if isinstance(value, dict):
        return " ".join(
            f"{key}={{{text}}}" if isinstance(item, dict) else f"{key}={text}"
            for key, item in value.items()
            if (text := describe(item)) or item == ""
        )
    if isinstance(value, list):
        return ",".join(map(describe, value))
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def age(moment: datetime) -> str:
    return f"{_span(datetime.now(UTC) - moment)} ago"


def time_left(moment: datetime) -> str:
    return f"in {_span(moment - datetime.now(UTC))}"


def duration(span: timedelta) -> str:
    seconds = max(span.total_seconds(), 0)
    if seconds < 0.1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(size_bytes: int) -> str:
    for unit, length in _SIZE_UNITS:
        if size_bytes >= length:
            return f"{size_bytes / length:.1f} {unit}"
    return f"{size_bytes} B"


def _span(span: timedelta) -> str:
    seconds = max(int(span.total_seconds()), 0)
    for unit, length in _AGE_UNITS:
        if seconds >= length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def _width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if not unicodedata.combining(char)
    )
