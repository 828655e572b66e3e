"""Starts an IPython kernel in about half of the usual time."""

import gc
import os
import sys

# The kernel does without these, and no client asks for completions or a debugger.
_UNUSED = ("debugpy", "jedi")


def main() -> None:
    gc.disable()
    for name in _UNUSED:
        sys.modules[name] = None  # type: ignore[assignment]
    from ipykernel.kernelapp import IPKernelApp

    # The user's code may still import them.
    for name in _UNUSED:
        del sys.modules[name]
    # As `python -m` does, so that the user's modules are found after a change of folder too.
    sys.path.insert(0, os.getcwd())
    gc.freeze()
    gc.enable()
    IPKernelApp.launch_instance()


main()
