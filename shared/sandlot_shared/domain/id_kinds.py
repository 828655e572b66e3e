"""The kinds of id, and the ids that derive from others. Random ones are in `runtime.ids`.

An id is two letters for its kind, sixteen characters, and then its home region.
"""

import base64
import hashlib
from enum import StrEnum

UNIQUE_BYTES = 10
_KIND_LENGTH = 2
_UNIQUE_LENGTH = 16


class Kind(StrEnum):
    SANDBOX = "sb"
    SNAPSHOT = "sn"
    TEMPLATE = "tp"
    VOLUME = "vl"
    FILE_SERVER = "fs"
    BATCH = "ba"
    REPLICA = "rp"
    OPERATION = "op"
    BUILD_VM = "bd"
    LAYER = "ly"
    COMMAND = "cm"
    SESSION = "se"
    CONTEXT = "cx"
    TENANT = "tn"
    KEY = "ky"
    LINK = "lk"
    OPERATOR_KEY = "ok"
    CHANGE = "cf"
    BACKUP = "bk"


def format_id(kind: Kind, unique: bytes, region: str) -> str:
    return f"{kind}{base64.b32encode(unique).decode().lower()}{region}"


def kind_of(an_id: str) -> str:
    return an_id[:_KIND_LENGTH]


def is_file_server(an_id: str) -> bool:
    """Whether it is a VM that serves a volume's files: see `domain.sandbox.file_server`."""
    return kind_of(an_id) == Kind.FILE_SERVER


def without_region(an_id: str) -> str:
    return an_id[: _KIND_LENGTH + _UNIQUE_LENGTH]


def home_of(an_id: str) -> str:
    return an_id[_KIND_LENGTH + _UNIQUE_LENGTH :]


def derived_id(kind: Kind, region: str, *parts: str) -> str:
    """The same parts always give the same id."""
    digest = hashlib.sha256("\0".join(parts).encode()).digest()
    return format_id(kind, digest[:UNIQUE_BYTES], region)


def sibling_id(kind: Kind, other_id: str) -> str:
    """The id of the one thing of this kind that belongs to another: an operation's layer, say."""
    return f"{kind}{other_id[_KIND_LENGTH:]}"


def numbered_id(kind: Kind, other_id: str, number: int, *more: str) -> str:
    """The id of one of several things of this kind that belong to another, in its region."""
    return derived_id(kind, home_of(other_id), f"{other_id} {number}", *more)


def template_id_of(region: str, tenant_id: str, name: str) -> str:
    """It derives from the name, so two first builds that race open the same stream."""
    return derived_id(Kind.TEMPLATE, region, tenant_id, name)
