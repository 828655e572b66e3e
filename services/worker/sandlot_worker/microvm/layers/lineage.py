"""Tracks a machine's parent layer, against which its next capture finds what changed.

The machine has its own hard links to the parent's files, which never change. So it is not affected
when a layer, a base snapshot or a guest image is evicted.
"""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandlot_shared.protocol import layers
from sandlot_shared.runtime.files import sync_path
from sandlot_worker.microvm.host.files import write_atomically

_STATE_FILE = "lineage.json"
_LAYER_FILES = (
    layers.DESCRIPTION_FILE,
    layers.DISK_FILE,
    layers.MEMORY_FILE,
    layers.DEVICE_STATE_FILE,
)
_REMEMBERED_CAPTURES = 64


class Ancestry(Struct, frozen=True, kw_only=True):
    """The layers that a machine descends from. Stored in `lineage.json`."""

    parent: str | None = None
    """The parent of the machine's next capture."""
    public: tuple[str, ...] = ()
    """The public layers among the parent and its known ancestors, nearest first."""
    memory_basis: str | None = None
    """The layer that the guest's memory equals, wherever the guest has not written since.

    If both this and `parent` are set, they are the same, unless the parent has no memory.
    """
    kernel: str = ""
    captures: tuple[str, ...] = ()
    """This VM's latest captures, oldest first. Only these can become `memory_basis`."""


@dataclass(frozen=True)
class Inheritance:
    """What a new machine starts with: its ancestry, and the layers' folders to link."""

    ancestry: Ancestry
    # Each folder's name is its layer's id.
    folders: Sequence[Path]


def link_layer(source: Path, target: Path) -> None:
    """Hard-links the layer's files into a new folder. Blocking."""
    target.mkdir()
    present = os.listdir(source)
    for name in _LAYER_FILES:
        if name in present:
            os.link(source / name, target / name)


class Lineage:
    """One machine's ancestry and links. The methods are blocking, the properties are not."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ancestry = Ancestry()

    @property
    def has_begun(self) -> bool:
        return (self.folder / _STATE_FILE).exists()

    @property
    def parent_disk(self) -> Path | None:
        parent = self.ancestry.parent
        return self.folder / parent / layers.DISK_FILE if parent else None

    @property
    def basis_memory(self) -> Path | None:
        basis = self.ancestry.memory_basis
        return self.folder / basis / layers.MEMORY_FILE if basis else None

    @property
    def public_parents(self) -> tuple[str, ...]:
        """The public layers that must be in the layer cache beside a capture."""
        return self.ancestry.public if self.ancestry.parent in self.ancestry.public else ()

    @property
    def _parents_folders(self) -> list[Path]:
        parent = self.ancestry.parent
        held = self.public_parents or ((parent,) if parent else ())
        return [self.folder / layer_id for layer_id in held]

    def begin(self, inheritance: Inheritance) -> None:
        self.folder.mkdir()
        for source in inheritance.folders:
            link_layer(source, self.folder / source.name)
        self._save(inheritance.ancestry)

    def load(self) -> None:
        """Reads the ancestry at adoption, and drops a parent whose disk is missing.

        A power cut may have lost any of these files. It also ended the VM, so the memory does not
        matter.
        """
        with suppress(FileNotFoundError, msgspec.DecodeError):
            content = (self.folder / _STATE_FILE).read_bytes()
            self.ancestry = msgspec.json.decode(content, type=Ancestry)
        if not all((folder / layers.DISK_FILE).exists() for folder in self._parents_folders):
            self.ancestry = replace(self.ancestry, parent=None)

    def for_same_disk(self, kernel: str) -> Inheritance:
        """The inheritance of a new machine that boots this machine's disk."""
        ancestry = Ancestry(parent=self.ancestry.parent, public=self.ancestry.public, kernel=kernel)
        return Inheritance(ancestry, self._parents_folders)

    def record_capture(self, layer_id: str) -> None:
        if layer_id not in self.ancestry.captures:
            captures = (*self.ancestry.captures, layer_id)[-_REMEMBERED_CAPTURES:]
            self._save(replace(self.ancestry, captures=captures))

    def rebase(self, layer: Path) -> None:
        """Makes a capture the parent. If it is gone, or is another VM's, leaves no parent."""
        old, layer_id = self.ancestry, layer.name
        if layer_id == old.parent or self._is_before_basis(layer_id):
            return
        new = replace(old, parent=None)
        if layer_id in old.captures and self._link(layer):
            has_memory = (self.folder / layer_id / layers.MEMORY_FILE).exists()
            basis = layer_id if has_memory else old.memory_basis
            new = replace(old, parent=layer_id, memory_basis=basis)
        # Set this first, in case the datastore is too full to save it. The next capture then does.
        self.ancestry = new
        self._save(new)
        # Without the sync, a power cut could bring back a parent that the object store no longer
        # has.
        sync_path(self.folder / _STATE_FILE)
        for held in self.folder.iterdir():
            if held.is_dir() and held.name not in (new.parent, new.memory_basis):
                shutil.rmtree(held)

    def _is_before_basis(self, layer_id: str) -> bool:
        captures, basis = self.ancestry.captures, self.ancestry.memory_basis
        return basis in captures and layer_id in captures[: captures.index(basis) + 1]

    def _link(self, layer: Path) -> bool:
        held = self.folder / layer.name
        shutil.rmtree(held, ignore_errors=True)
        try:
            link_layer(layer, held)
        except OSError:
            return False
        return (held / layers.DISK_FILE).exists()

    def _save(self, ancestry: Ancestry) -> None:
        write_atomically(self.folder / _STATE_FILE, msgspec.json.encode(ancestry))
        self.ancestry = ancestry
