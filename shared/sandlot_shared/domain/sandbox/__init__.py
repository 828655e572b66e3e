"""A sandbox's stream: its lifecycle from the create to the delete."""

from sandlot_shared.domain.sandbox.decisions import decide
from sandlot_shared.domain.sandbox.evolution import evolve
from sandlot_shared.domain.sandbox.state import Sandbox

__all__ = ["Sandbox", "decide", "evolve"]
