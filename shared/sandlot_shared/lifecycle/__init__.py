"""The lifecycle of a sandbox, free of I/O: `decide` gives events and `evolve` gives state."""

from sandlot_shared.lifecycle.decisions import decide
from sandlot_shared.lifecycle.evolution import evolve
from sandlot_shared.lifecycle.state import Sandbox

__all__ = ["Sandbox", "decide", "evolve"]
