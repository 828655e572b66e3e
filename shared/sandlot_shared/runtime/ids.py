"""Makes random ids, and recognises ids. `domain.id_kinds` describes their form."""

import os
import re

from sandlot_shared.domain.id_kinds import UNIQUE_BYTES, format_id
from sandlot_shared.domain.id_kinds import Kind as Kind

REGION_PATTERN = r"[a-z][a-z0-9]{0,15}"
_ID = re.compile(rf"(?P<kind>[a-z]{{2}})[a-z2-7]{{16}}(?P<region>{REGION_PATTERN})")


def new_id(kind: Kind, region: str) -> str:
    return format_id(kind, os.urandom(UNIQUE_BYTES), region)


def is_id(text: str, kind: Kind) -> bool:
    match = _ID.fullmatch(text)
    return match is not None and match["kind"] == kind


def region_of(text: str, *kinds: Kind) -> str | None:
    """The id's home region, or None if the text is not an id of one of these kinds."""
    match = _ID.fullmatch(text)
    return match["region"] if match and match["kind"] in kinds else None
