"""What every kind of subscription shares: its filter, its cursor, and the events' public form."""

import base64
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, Self, get_args

import msgspec

from sandlot_shared import wire
from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import SCHEMA_VERSION, Activity, Event, Recorded

TYPES = {kind.__struct_config__.tag: kind for kind in get_args(Event | Activity)}
EXPIRING_TYPES = frozenset(kind.__struct_config__.tag for kind in get_args(Activity))
IN_THE_ENVELOPE = ("type", "operation_id", "traceparent")
CURSOR_VERSION = 1


class Place(NamedTuple):
    position: int
    horizon: int = 0
    """How far activity had expired when its reader began, which is no loss to that reader."""


START = Place(0, 2**63 - 1)


class Filter(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    sandbox_id: str | None = None
    operation_id: str | None = None
    types: tuple[str, ...] = ()
    """Each a type, or a family such as `command.*`."""
    metadata: dict[str, str] = {}

    @cached_property
    def exact_types(self) -> frozenset[str]:
        return frozenset(e for e in TYPES if e in self.types or _family(e) in self.types)

    def checked(self) -> Self:
        if unknown := set(self.types) - TYPES.keys() - set(map(_family, TYPES)):
            known = f"a family such as command.*, or one of {', '.join(sorted(TYPES))}"
            raise Refusal(Code.INVALID_REQUEST, f"type: {min(unknown)!r} is not {known}")
        return self

    @property
    def takes_activity(self) -> bool:
        return not self.operation_id and bool(EXPIRING_TYPES & (self.exact_types or TYPES.keys()))

    def takes(self, recorded: Recorded, metadata: Mapping[str, str]) -> bool:
        """`metadata` is its sandbox's. The store's query must agree with this."""
        return (
            self.sandbox_id in (None, recorded.stream_id)
            and self.operation_id in (None, recorded.event.operation_id)
            and (not self.types or recorded.event.type in self.exact_types)
            and self.metadata.items() <= metadata.items()
        )


def _family(type: str) -> str:
    return f"{type.partition('.')[0]}.*"


def encode_cursor(places: dict[str, object]) -> str:
    """It holds a place for each region, so that one can span several."""
    packed = msgspec.json.encode((CURSOR_VERSION, places))
    return base64.urlsafe_b64encode(packed).decode().rstrip("=")


def cursor_at(region: str, place: Place) -> str:
    return encode_cursor({region: place if place.horizon > place.position else place.position})


def cloud_event(recorded: Recorded, region: str, horizon: int = 0) -> wire.CloudEvent:
    event = recorded.event
    data = msgspec.to_builtins(event)
    for repeated in IN_THE_ENVELOPE:
        data.pop(repeated, None)
    return wire.CloudEvent(
        id=recorded.id,
        source=f"/sandlot/{region}",
        type=event.type,
        subject=recorded.stream_id,
        time=recorded.at,
        dataschema=f"urn:sandlot:event:{event.type}:{SCHEMA_VERSION}",
        data=data,
        cursor=cursor_at(region, Place(recorded.position, horizon)),
        operationid=event.operation_id,
    )
