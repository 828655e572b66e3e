"""Ids: two letters for the kind, sixteen random characters, then the home region."""

import base64
import hashlib
import os
import re

from sandlot_shared.id_kinds import Kind as Kind

REGION_PATTERN = r"[a-z][a-z0-9]{0,15}"
_UNIQUE_BYTES = 10
_ID = re.compile(rf"(?P<kind>[a-z]{{2}})[a-z2-7]{{16}}(?P<region>{REGION_PATTERN})")


def new_id(kind: Kind, region: str) -> str:
    return _format(kind, os.urandom(_UNIQUE_BYTES), region)


def derived_id(kind: Kind, region: str, *parts: str) -> str:
    """The same parts always give the same id."""
    digest = hashlib.sha256("\0".join(parts).encode()).digest()
    return _format(kind, digest[:_UNIQUE_BYTES], region)


def is_id(text: str, kind: Kind) -> bool:
    match = _ID.fullmatch(text)
    return match is not None and match["kind"] == kind


def region_of(text: str, *kinds: Kind) -> str | None:
    """None unless it is an id of one of these kinds."""
    match = _ID.fullmatch(text)
    return match["region"] if match and match["kind"] in kinds else None


def _format(kind: Kind, unique: bytes, region: str) -> str:
    return f"{kind}{base64.b32encode(unique).decode().lower()}{region}"
