"""How a long-lived process imports its code. This module must itself import next to nothing."""

import gc
import importlib


def start(package: str) -> None:
    """Import the package's module `main`, and run its function `main`."""
    # Collections would take a third of the imports' time, and find almost nothing.
    gc.disable()
    module = importlib.import_module(f"{package}.main")
    # What was imported lives for ever, and a collection that visited it would stall a request.
    gc.freeze()
    gc.enable()
    module.main()
