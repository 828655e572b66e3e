"""Translates between E2B's names for templates, tags and builds and ours."""

import base64
from uuid import UUID

from sandlot_api.e2b.errors import E2bError
from sandlot_shared.protocol import wire
from sandlot_shared.runtime.ids import Kind

DEFAULT_TAG = "default"
_SWAPPED = {DEFAULT_TAG: wire.DEFAULT_TAG, wire.DEFAULT_TAG: DEFAULT_TAG}
_UNIQUE = slice(2, 18)


def other_tag(tag: str) -> str:
    """Translates a tag in either direction.

    The two default tags swap places, so they stay distinct.
    """
    return _SWAPPED.get(tag, tag)


def reference(theirs: str, region: str) -> str:
    """Translates E2B's `team/name:tag`, where the tag may be a build's id.

    The team is ignored, because a tenant has only one.
    """
    name, _, tag = theirs.strip("/").rpartition("/")[2].partition(":")
    if len(tag) == 36 and tag.count("-") == 4:
        tag = id_of_build(Kind.SNAPSHOT, tag, region)
    is_plain = not tag or (name, tag) == (wire.DEFAULT_TEMPLATE, DEFAULT_TAG)
    return name if is_plain else f"{name}:{other_tag(tag)}"


def build_id(our_id: str) -> str:
    """E2B's UUID for a build.

    A build's operation and its template version share the random part of their ids, which fits in a
    UUID.
    """
    return str(UUID(bytes=bytes(6) + base64.b32decode(our_id[_UNIQUE].upper())))


def id_of_build(kind: Kind, build_id: str, region: str) -> str:
    try:
        unique = UUID(build_id).bytes[6:]
    except ValueError:
        raise E2bError(404, f"there is no build {build_id}") from None
    return f"{kind}{base64.b32encode(unique).decode().lower()}{region}"
