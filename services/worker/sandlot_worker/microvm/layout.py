"""The paths in the worker's data folder. docs/worker.md describes each."""

import fcntl
import os
from pathlib import Path

from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.files import write_atomically
from sandlot_worker.microvm.host.programs import HostError

FORMAT = "1"


class Layout:
    def __init__(self, settings: HostSettings) -> None:
        self.root = Path(settings.data_dir).resolve() / "worker"
        # Not on the datastore, so that VMMs can be found and ended even if it is full or damaged.
        self.machines = self.root / "machines"
        self.datastore_image = self.root / "volume.img"
        self.datastore = self.root / "volume"
        self.images = self.datastore / "images"
        self.bases = self.datastore / "bases"
        self.disks = self.datastore / "disks"
        self.drafts = self.datastore / "drafts"
        self.parents = self.datastore / "parents"
        self.steps = self.datastore / "steps"
        self.uploads = self.datastore / "uploads"
        self.layer_cache = LayerCache(settings.data_dir)

    def lock(self) -> int:
        """Locks the folder for this process, until the returned descriptor is closed."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The folder holds every guest's disk, and an operator may have created it with a wider
        # mode.
        self.root.chmod(0o700)
        fd = os.open(self.root / "host.lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HostError(f"another worker is using {self.root}") from None
            self._check_format()
            self.machines.mkdir(mode=0o700, exist_ok=True)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _check_format(self) -> None:
        marker = self.root / "format"
        found = marker.read_text().strip() if marker.exists() else ""
        if not found:
            write_atomically(marker, f"{FORMAT}\n".encode())
        elif found != FORMAT:
            raise HostError(f"{self.root} has format {found}, and this version reads {FORMAT}")
