"""The kinds of id. Apart from `ids`, since the lifecycle may draw no random one."""

from enum import StrEnum


class Kind(StrEnum):
    SANDBOX = "sb"
    OPERATION = "op"
    SNAPSHOT = "sn"
    LAYER = "ly"
    COMMAND = "cm"
    TENANT = "tn"
    KEY = "ky"


def sibling_id(kind: Kind, other_id: str) -> str:
    """The id of the one thing of this kind that belongs to another, such as an operation's."""
    return f"{kind}{other_id[len(kind) :]}"
