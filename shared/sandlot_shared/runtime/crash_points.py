"""Named points in the code at which a test can make a service crash."""

import os
import signal
from pathlib import Path

_FOLDER = os.environ.get("SANDLOT_CRASH_POINTS_DIR")


def crash_point(name: str) -> None:
    """Dies as under `kill -9` if the crash points folder holds a file of this name.

    The file is removed first, so the service crashes once.
    """
    if _FOLDER:
        try:
            Path(_FOLDER, name).unlink()
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)
