"""What every kind of subscription shares: its filter, its cursor, and the events' public form."""

import base64
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Self, get_args
from urllib.parse import urlencode

import msgspec

from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Activity, AnyEvent, Recorded
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind, is_id, region_of

TYPES = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}
EXPIRING_TYPES = frozenset(kind.__struct_config__.tag for kind in get_args(Activity))
IN_THE_ENVELOPE = ("type", "operation_id", "traceparent", "actor")
CURSOR_VERSION = 1
MIN_RESTORED_POSITION = 10**15
"""Only a database that has been restored gives out positions this high."""


class Place(NamedTuple):
    position: int
    horizon: int = 0
    """How far history had expired when the reader began. The reader is told of no gap below it."""


START = Place(0, 2**63 - 1)


class StoredEvent(NamedTuple):
    """A row of the history. It is not decoded, so a change to its struct cannot alter it."""

    position: int
    stream_id: str
    subject: str
    version: int
    """0 for activity."""
    tenant_id: str
    type: str
    schema_version: int
    operation_id: str | None
    at: datetime
    traceparent: str | None
    is_retired: bool
    data: bytes
    actor: str | None = None
    origin_region: str | None = None
    origin_position: int | None = None
    """These two are set for an event of another region, whose id and cursor it keeps."""

    @property
    def id(self) -> str:
        position = self.origin_position or self.position
        if not self.version:
            return f"{self.stream_id}-a{position}"
        # After a restore a stream's versions are used again, but no position is.
        is_restored = position >= MIN_RESTORED_POSITION
        return f"{self.stream_id}-{self.version}{f'r{position}' if is_restored else ''}"


class Filter(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    sandbox_id: str | None = None
    """Matches an event's subject."""
    target_id: str | None = None
    """Matches an event's stream."""
    operation_id: str | None = None
    actor: str | None = None
    types: tuple[str, ...] = ()
    """Each a type, or a family such as `command.*`."""
    metadata: dict[str, str] = {}

    @cached_property
    def exact_types(self) -> frozenset[str]:
        return frozenset(e for e in TYPES if e in self.types or _family(e) in self.types)

    def checked(self) -> Self:
        if unknown := set(self.types) - TYPES.keys() - set(map(_family, TYPES)):
            known = f"a family such as command.*, or one of {', '.join(sorted(TYPES))}"
            raise RequestError(Code.INVALID_REQUEST, f"type: {min(unknown)!r} is not {known}")
        # No match would read as "this key did nothing". The text may be a key, so it is not echoed.
        if self.actor is not None and not region_of(self.actor, Kind.KEY, Kind.OPERATOR_KEY):
            why = "must be a key's whole id, and not its label or the key itself"
            raise RequestError(Code.INVALID_REQUEST, f"actor: {why}")
        return self

    @property
    def sandbox(self) -> str | None:
        """The one sandbox whose history it asks for."""
        return next(filter(_is_sandbox, (self.sandbox_id, self.target_id)), None)

    @property
    def takes_activity(self) -> bool:
        return bool(EXPIRING_TYPES & (self.exact_types or TYPES.keys()))

    def takes(self, event: StoredEvent, metadata: Mapping[str, str]) -> bool:
        """`metadata` is that of the event's subject. `history.scan` must agree with this."""
        return (
            self.sandbox_id in (None, event.subject)
            and self.target_id in (None, event.stream_id)
            and self.operation_id in (None, event.operation_id)
            and self.actor in (None, event.actor)
            and (not self.types or event.type in self.exact_types)
            and self.metadata.items() <= metadata.items()
        )


def _is_sandbox(an_id: str | None) -> bool:
    return an_id is not None and is_id(an_id, Kind.SANDBOX)


def _family(type: str) -> str:
    return f"{type.partition('.')[0]}.*"


def encode_cursor(places: dict[str, object]) -> str:
    """It holds a place for each region, so that one can span several."""
    packed = msgspec.json.encode((CURSOR_VERSION, places))
    return base64.urlsafe_b64encode(packed).decode().rstrip("=")


def cursor_at(region: str, place: Place) -> str:
    return encode_cursor({region: place if place.horizon > place.position else place.position})


def public_id(event: StoredEvent | Recorded, region: str) -> str:
    """The id that subscribers get for an event that happened in this region.

    An activity's own id has only a position, which another region of the sandbox may use too.
    """
    is_at_home = region_of(event.stream_id, Kind.SANDBOX) in (None, region)
    return event.id if event.version or is_at_home else f"{event.id}-{region}"


def cloud_event(event: StoredEvent, region: str, horizon: int = 0) -> wire.CloudEvent:
    data = msgspec.json.decode(event.data)
    for repeated in IN_THE_ENVELOPE:
        data.pop(repeated, None)
    place = Place(event.position, horizon)
    if event.origin_region and event.origin_position:
        region, place = event.origin_region, Place(event.origin_position, START.horizon)
    return wire.CloudEvent(
        id=public_id(event, region),
        source=f"/sandlot/{region}",
        type=event.type,
        subject=event.subject,
        time=event.at,
        dataschema=f"urn:sandlot:event:{event.type}:{event.schema_version}",
        data=data,
        cursor=cursor_at(region, place),
        operationid=event.operation_id,
        targetid=event.stream_id,
        actor=event.actor,
    )


def by_reference(event: wire.CloudEvent, region: str, position: int) -> bytes:
    """For a receiver to which it is too large: `dataref` is the path of the page that has it."""
    query = {"target_id": event.targetid, "limit": 1}
    query["cursor"] = encode_cursor({region: Place(position - 1, START.horizon)})
    reference = {"data": {}, "dataref": f"/v1/events?{urlencode(query)}"}
    return msgspec.json.encode(msgspec.structs.asdict(event) | reference)
