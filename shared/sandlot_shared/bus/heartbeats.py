"""Fits a heartbeat into one message: any scheduler may take it, so it cannot go in parts."""

import random
from collections.abc import Iterable
from itertools import accumulate
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from sandlot_shared.bus.sizes import MAX_MESSAGE_BYTES
from sandlot_shared.domain.events import Failure
from sandlot_shared.protocol.messages import Heartbeat, Report

T = TypeVar("T")

_SHORT_MESSAGE_LENGTH = 40


def encode_heartbeat(heartbeat: Heartbeat) -> bytes:
    """Every holding goes along, since the lease depends on it. Captures and layers can take
    turns: without its capture a report decides nothing, and the list of layers is only a hint.
    """
    if len(payload := msgspec.json.encode(heartbeat)) <= MAX_MESSAGE_BYTES:
        return payload
    layers, heartbeat = _shuffled(heartbeat.layers), replace(heartbeat, layers=[])
    if _room(heartbeat) < MAX_MESSAGE_BYTES // 8:
        whole = heartbeat.holdings
        holdings = [_shortened(each) for each in whole]
        captured = _shuffled([at for at, each in enumerate(whole) if each.capture])
        room = _room(replace(heartbeat, holdings=holdings)) // 2
        for at in captured[: _count_within(room, (whole[at].capture for at in captured))]:
            holdings[at] = replace(holdings[at], capture=whole[at].capture)
        heartbeat = replace(heartbeat, holdings=holdings)
    count = _count_within(_room(heartbeat), layers)
    return msgspec.json.encode(replace(heartbeat, layers=layers[:count]))


def _shuffled(items: list[T]) -> list[T]:
    return random.sample(items, len(items))


def _room(heartbeat: Heartbeat) -> int:
    return MAX_MESSAGE_BYTES - len(msgspec.json.encode(heartbeat))


def _count_within(room_bytes: int, items: Iterable[object]) -> int:
    totals = accumulate(len(msgspec.json.encode(each)) + len(",") for each in items)
    return sum(total <= room_bytes for total in totals)


def _shortened(report: Report) -> Report:
    return replace(report, failure=_short(report.failure), held=_short(report.held), capture=None)


def _short(failure: Failure | None) -> Failure | None:
    """The report itself has the whole message. Escaped, one character can take six bytes."""
    if failure is None:
        return None
    plain = "".join(c for c in failure.message if c.isascii() and c.isprintable())
    return Failure(failure.cause, plain[:_SHORT_MESSAGE_LENGTH])
