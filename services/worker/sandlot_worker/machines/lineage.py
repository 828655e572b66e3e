"""What a machine's next capture is compared with.

The machine has its own hard links to those layers' files, which never change. So it loses
nothing when the shelf, a base or an image lets go of them.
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

from sandlot_shared import layers
from sandlot_shared.files import sync_path
from sandlot_worker.host.files import write_atomically

_STATE_FILE = "lineage.json"
_LAYER_FILES = (
    layers.DESCRIPTION_FILE,
    layers.DISK_FILE,
    layers.MEMORY_FILE,
    layers.DEVICE_STATE_FILE,
)
_REMEMBERED_CAPTURES = 64


class Ancestry(Struct, frozen=True, kw_only=True):
    parent: str | None = None
    """What a capture names as its parent."""
    public: tuple[str, ...] = ()
    """The public layers among the parent and its known ancestors, nearest first."""
    memory_basis: str | None = None
    """The layer that the guest's memory equals wherever the guest has not written. It is the
    parent, if there is both."""
    kernel: str = ""
    captures: tuple[str, ...] = ()
    """This VM's latest, oldest first. No other layer can become its memory's basis."""


@dataclass(frozen=True)
class Inheritance:
    ancestry: Ancestry
    # Each is named by its layer's id.
    folders: Sequence[Path]


def link_layer(source: Path, target: Path) -> None:
    """Blocks. Takes those of a layer's files that it has."""
    target.mkdir()
    present = os.listdir(source)
    for name in _LAYER_FILES:
        if name in present:
            os.link(source / name, target / name)


class Lineage:
    """Methods block, and properties do not."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ancestry = Ancestry()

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
        """The layers that must be on the shelf beside a capture."""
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
        """A power cut may have taken any of it. It also ended the VM, so only the disk matters."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            content = (self.folder / _STATE_FILE).read_bytes()
            self.ancestry = msgspec.json.decode(content, type=Ancestry)
        if not all((folder / layers.DISK_FILE).exists() for folder in self._parents_folders):
            self.ancestry = replace(self.ancestry, parent=None)

    def for_same_disk(self, kernel: str) -> Inheritance:
        """What a machine inherits that boots this one's disk."""
        ancestry = Ancestry(parent=self.ancestry.parent, public=self.ancestry.public, kernel=kernel)
        return Inheritance(ancestry, self._parents_folders)

    def note_capture(self, layer_id: str) -> None:
        if layer_id not in self.ancestry.captures:
            captures = (*self.ancestry.captures, layer_id)[-_REMEMBERED_CAPTURES:]
            self._save(replace(self.ancestry, captures=captures))

    def rebase(self, layer: Path) -> None:
        """Make a capture the parent. If it is gone, or was another VM's, there is no parent."""
        old, layer_id = self.ancestry, layer.name
        if layer_id == old.parent or self._is_before_basis(layer_id):
            return
        new = replace(old, parent=None)
        if layer_id in old.captures and self._hold(layer):
            new = replace(old, parent=layer_id, memory_basis=layer_id)
        # Even if the volume is too full to note it: the next capture's note carries it along.
        self.ancestry = new
        self._save(new)
        # Or a power cut would bring back a parent that may have been collected.
        sync_path(self.folder / _STATE_FILE)
        for held in self.folder.iterdir():
            if held.is_dir() and held.name != new.memory_basis:
                shutil.rmtree(held)

    def _is_before_basis(self, layer_id: str) -> bool:
        captures, basis = self.ancestry.captures, self.ancestry.memory_basis
        return basis in captures and layer_id in captures[: captures.index(basis) + 1]

    def _hold(self, layer: Path) -> bool:
        held = self.folder / layer.name
        shutil.rmtree(held, ignore_errors=True)
        try:
            link_layer(layer, held)
        except OSError:
            return False
        return (held / layers.MEMORY_FILE).exists()

    def _save(self, ancestry: Ancestry) -> None:
        write_atomically(self.folder / _STATE_FILE, msgspec.json.encode(ancestry))
        self.ancestry = ancestry
