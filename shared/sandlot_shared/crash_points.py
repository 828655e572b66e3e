"""Named places at which a test can have a service die."""

import os
import signal
from pathlib import Path

_FOLDER = os.environ.get("SANDLOT_CRASH_POINTS_DIR")


def crash_point(name: str) -> None:
    """If the folder holds a file of this name, remove it and die as under `kill -9`."""
    if _FOLDER:
        try:
            Path(_FOLDER, name).unlink()
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)
