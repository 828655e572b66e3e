"""The launcher of the one-machine stack."""

from sandlot_cli.stack.control import control_settings
from sandlot_cli.stack.privileges import become_root

__all__ = ["become_root", "control_settings"]
