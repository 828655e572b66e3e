"""Opaque cursors, as callers send them back."""

import base64
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec

from sandlot_api.inputs import invalid
from sandlot_shared import wire
from sandlot_shared.errors import Refusal
from sandlot_shared.lifecycle import Sandbox
from sandlot_shared.subscriptions import CURSOR_VERSION, START, Place, encode_cursor

Listed = TypeVar("Listed", wire.SandboxInfo, wire.SnapshotInfo, Sandbox)
Named = TypeVar("Named", wire.TemplateInfo, wire.SecretInfo)

_Position = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_ListPlace = tuple[
    Annotated[datetime, msgspec.Meta(tz=True)], Annotated[str, msgspec.Meta(pattern="^[a-z0-9]+$")]
]


def encode(region: str, place: object) -> str:
    return encode_cursor({region: place})


def page_of(region: str, found: list[Listed], limit: int) -> wire.Page[Listed]:
    """`found` holds one more than the limit if there is a next page."""
    page = found[:limit]
    more = encode(region, (page[-1].created_at, page[-1].id)) if found[limit:] else None
    return wire.Page(page, more)


def page_by_name(region: str, found: list[Named], limit: int) -> wire.Page[Named]:
    more = encode(region, found[limit - 1].name) if found[limit:] else None
    return wire.Page(found[:limit], more)


def number(region: str, cursor: str | None) -> int | None:
    return int(_decode(region, cursor, _Position)) if cursor else None


def event_place(region: str, cursor: str | None) -> Place:
    if not cursor:
        return START
    # Not as one union: msgspec crashes on a bounded integer beside a tuple.
    if isinstance(places(cursor).get(region), list):
        return Place(*_decode(region, cursor, tuple[_Position, _Position]))
    return Place(_decode(region, cursor, _Position))


def list_place(region: str, cursor: str | None) -> tuple[datetime, str] | None:
    if not cursor:
        return None
    created_at, sandbox_id = _decode(region, cursor, _ListPlace)
    if not 2000 <= created_at.year < 9999:
        raise _foreign()
    return created_at, sandbox_id


def name_place(region: str, cursor: str | None) -> str:
    return str(_decode(region, cursor, wire.Name)) if cursor else ""


def places(cursor: str | None) -> dict[str, object]:
    if not cursor:
        return {}
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        packed = base64.urlsafe_b64decode(cursor + "==")
        version, found = msgspec.json.decode(packed, type=tuple[int, dict[str, object]])
        if version == CURSOR_VERSION:
            return found
    raise _foreign()


def _decode(region: str, cursor: str, kind: Any) -> Any:
    try:
        return msgspec.convert(places(cursor)[region], kind)
    except (KeyError, msgspec.ValidationError):
        raise _foreign() from None


def _foreign() -> Refusal:
    return invalid("cursor", "is not one that this list gave out")
