"""Files by which a worker and its host's service manager tell each other how things stand."""

from pathlib import Path


class StatusFiles:
    def __init__(self, data_dir: str) -> None:
        folder = Path(data_dir, "worker")
        self.working = folder / "working"
        """The worker's: it takes orders."""
        self.leaving = folder / "leaving"
        """The host's: move every sandbox away."""
        self.empty = folder / "empty"
        """The worker's answer: none is left, and none will come."""

    def clear(self) -> None:
        for each in (self.working, self.leaving, self.empty):
            each.unlink(missing_ok=True)
