"""Layers: the bytes behind a snapshot, as the worker and the snapshotter share them on disk.

A layer is a folder of whole files that never change, with a description. Its files are reflinks of
its parent's, so it costs only what differs. A template's image and a base snapshot are public
layers, named by digest; all others belong to one tenant. A capture without memory has only a disk.

Layers live in the worker's layer cache. The worker creates the cache, adds captures to it and
evicts from it. The snapshotter stores layers from it and fetches layers into it. Both build a
folder under `drafts` and rename it into place. A fetch with memory may replace a layer that was
fetched without.
"""

from pathlib import Path

import msgspec
from msgspec import Struct

from sandlot_shared.domain.sizes import Size

FORMAT = 1
MEMORY_FILE = "memory"
DEVICE_STATE_FILE = "device-state"
DISK_FILE = "disk"
DRIVE_CHANGES_FILE = "drive-changes"
"""Beside the memory of a VM that reads volumes: where its drives differ from those volumes."""
DESCRIPTION_FILE = "layer.json"
STORED_MARK = "stored"
"""The snapshotter adds this empty file once the object store has the layer."""

Range = tuple[int, int]
"""An offset and a length, in bytes."""


class Devices(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A VM's devices besides its root disk and its network card. Its memory loads only with these.

    The defaults describe a VM that was saved before it could have any.
    """

    spare_drives: int = 0
    """Each is empty until a volume is put into it."""
    balloon: bool = False
    """It is never inflated. The guest reports its free pages through it."""


class Platform(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a layer's memory was saved under. Its disk boots anywhere on the same architecture."""

    compatibility: str
    cpu_features: str = ""
    """This and `compatibility` decide where the memory can load: see `domain.compatibility`."""
    vmm: str
    vmm_version: str
    accelerator: str
    architecture: str
    cpu: str
    kernel: str
    devices: Devices = Devices()


class Description(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    public: bool = False
    parent: str | None = None
    parent_is_public: bool = False
    """A public parent stays in the layer cache for as long as this layer is there and unstored."""
    changed: dict[str, list[Range]] = {}
    """For each file, the sorted ranges that differ from the parent's file.

    Outside them the file equals the parent's, or is zero past its end. A file that is not named
    here shares nothing with the parent.
    """
    size: Size | None = None
    """An image has only a disk, so it has no size and no platform."""
    platform: Platform | None = None


class LayerCache:
    """The paths of the layers on a worker's datastore. On disk, the folder is called `shelf`."""

    def __init__(self, data_dir: str) -> None:
        datastore = Path(data_dir).resolve() / "worker" / "volume"
        self.root = datastore / "shelf"
        self.drafts = datastore / "shelf-drafts"
        """A draft's name begins with `worker-` or `snapshotter-`. Each cleans up its own drafts."""

    def folder(self, layer_id: str) -> Path:
        return self.root / layer_id

    def has(self, layer_id: str, *, memory: bool) -> bool:
        return (self.folder(layer_id) / (MEMORY_FILE if memory else DISK_FILE)).exists()

    def describe(self, layer_id: str) -> Description:
        content = (self.folder(layer_id) / DESCRIPTION_FILE).read_bytes()
        return msgspec.json.decode(content, type=Description)
