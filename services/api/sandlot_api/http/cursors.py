"""Builds pages of lists, and decodes the opaque cursors that callers send back."""

import base64
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec

from sandlot_api.http.inputs import invalid
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.sandbox import Sandbox
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.subscriptions import CURSOR_VERSION, START, Place, encode_cursor
from sandlot_shared.store.paging import Batch

Listed = TypeVar(
    "Listed",
    wire.SandboxInfo,
    wire.SnapshotInfo,
    wire.VolumeInfo,
    wire.KeyInfo,
    wire.LinkInfo,
    Sandbox,
)
Named = TypeVar("Named", wire.TemplateInfo, wire.SecretInfo, wire.WebhookInfo)
T = TypeVar("T")

# Room for the fields of a page other than its items.
_ENVELOPE_BYTES = 16 * 1024

_Position = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_ListPlace = tuple[
    Annotated[datetime, msgspec.Meta(tz=True)], Annotated[str, msgspec.Meta(pattern="^[a-z0-9]+$")]
]


def encode(region: str, place: object) -> str:
    return encode_cursor({region: place})


def fit_page(items: Iterable[T]) -> list[T]:
    """The leading items that fit in one page. The first item is kept whatever its size."""
    kept: list[T] = []
    size_bytes = _ENVELOPE_BYTES
    for item in items:
        size_bytes += len(msgspec.json.encode(item)) + 1
        if kept and size_bytes > wire.MAX_PAGE_BYTES:
            break
        kept.append(item)
    return kept


def page(
    region: str,
    found: Sequence[T],
    limit: int,
    place_of: Callable[[T], object],
    show: Callable[[T], Any] = lambda item: item,
) -> wire.Page[Any]:
    """Builds a page.

    `found` is a `Batch`, or has more than `limit` items if there is a next page.
    """
    shown = fit_page(map(show, found[:limit]))
    has_more = len(shown) < len(found) or (isinstance(found, Batch) and found.has_more)
    return wire.Page(shown, encode(region, place_of(found[len(shown) - 1])) if has_more else None)


def page_of(
    region: str, found: list[Listed], limit: int, show: Callable[[Listed], Any] = lambda item: item
) -> wire.Page[Any]:
    return page(region, found, limit, lambda last: (last.created_at, last.id), show)


def page_by_name(
    region: str, found: list[Named], limit: int, show: Callable[[Named], Any] = lambda item: item
) -> wire.Page[Any]:
    return page(region, found, limit, lambda last: last.name, show)


def number(region: str, cursor: str | None) -> int | None:
    return int(_decode(region, cursor, _Position)) if cursor else None


def event_place(region: str, cursor: str | None) -> Place:
    if not cursor:
        return START
    # Decode the two forms separately: msgspec crashes on a union of a bounded integer and a tuple.
    if isinstance(places(cursor).get(region), list):
        return Place(*_decode(region, cursor, tuple[_Position, _Position]))
    return Place(_decode(region, cursor, _Position))


def list_place(region: str, cursor: str | None) -> tuple[datetime, str] | None:
    if not cursor:
        return None
    created_at, sandbox_id = _decode(region, cursor, _ListPlace)
    if not 2000 <= created_at.year < 9999:
        raise _invalid_cursor()
    return created_at, sandbox_id


def name_place(region: str, cursor: str | None) -> str:
    return str(_decode(region, cursor, wire.Name)) if cursor else ""


def usage_place(region: str, cursor: str) -> tuple[str, str, str]:
    """The start and the end of a report's period, and the place of its last part so far."""
    since, until, place = _decode(region, cursor, tuple[str, str, str])
    if "\0" in place:
        raise _invalid_cursor()
    return since, until, place


def places(cursor: str | None) -> dict[str, object]:
    if not cursor:
        return {}
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        packed = base64.urlsafe_b64decode(cursor + "==")
        version, found = msgspec.json.decode(packed, type=tuple[int, dict[str, object]])
        if version == CURSOR_VERSION:
            return found
    raise _invalid_cursor()


def _decode(region: str, cursor: str, kind: Any) -> Any:
    try:
        return msgspec.convert(places(cursor)[region], kind)
    except (KeyError, msgspec.ValidationError):
        raise _invalid_cursor() from None


def _invalid_cursor() -> RequestError:
    return invalid("cursor", "is not one that this list gave out")
