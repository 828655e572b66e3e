"""How a long-lived process imports its code. This module must itself import next to nothing."""

import gc
import importlib
import sys


def start(package: str) -> None:
    """Import the package's module `main`, and run its function `main`."""
    # Garbage collection would take a third of the import time, and find almost nothing.
    gc.disable()
    import_structlog_alone()
    module = importlib.import_module(f"{package}.main")
    # Imported objects are never freed. Freezing them keeps later collections short, so that none
    # stalls a request.
    gc.freeze()
    gc.enable()
    module.main()


def import_structlog_alone() -> None:
    """Imports structlog without rich.

    Loading rich takes a tenth of a service's start, for a renderer that we never use.
    """
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        importlib.import_module("structlog")
        del sys.modules["rich"]
