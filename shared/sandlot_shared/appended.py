"""What a writer tells the relay after a commit. If this is lost, the relay finds the events."""

from msgspec import Struct

from sandlot_shared.events import Recorded
from sandlot_shared.lifecycle import Sandbox


class Awaited(Struct, frozen=True):
    """A committed request whose caller waits for the outcome."""

    request: Recorded
    sandbox: Sandbox | None = None
    """As that commit left it, for a pause or a wake. Their order starts no VM, so it may be old."""


class Appended(Struct, frozen=True):
    awaited: Awaited | None = None
    has_placement: bool = False
