"""Marker files through which the worker and its host's service manager signal each other."""

from pathlib import Path


class StatusFiles:
    def __init__(self, data_dir: str) -> None:
        folder = Path(data_dir, "worker")
        self.working = folder / "working"
        """Created by the worker once it takes orders."""
        self.leaving = folder / "leaving"
        """Created by the host, to have every sandbox moved away."""
        self.empty = folder / "empty"
        """Created by the worker once it is drained: it has no sandbox, and will get none."""

    def clear(self) -> None:
        for each in (self.working, self.leaving, self.empty):
            each.unlink(missing_ok=True)
