"""`sandlot doctor`: checks of the host, each of which gives a `Finding`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""
