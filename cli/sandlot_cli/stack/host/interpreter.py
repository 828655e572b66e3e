"""Whether this Python has the Linux calls that the stack needs. scripts/setup-venv runs it too.

A Python leaves out each call that the C library of its build lacked, and conda builds against a
very old one.
"""

import importlib
import sys

_CALLS = (
    "os.memfd_create",
    "os.pidfd_open",
    "os.P_PIDFD",
    "signal.pidfd_send_signal",
    "fcntl.F_ADD_SEALS",
)


def missing_calls() -> list[str]:
    parts = (each.split(".") for each in _CALLS)
    return [name for module, name in parts if not hasattr(importlib.import_module(module), name)]


if __name__ == "__main__":
    sys.exit(bool(missing_calls()))
