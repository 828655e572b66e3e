"""The file that a restored VM maps privately. QEMU opens it for writing, so never the layer's own.

A lone VM gets a reflink, which is ready at once whatever its size. Siblings get one sealed copy in
memory, which takes time to fill, and which they then share.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_worker.host.blocking import in_thread
from sandlot_worker.host.files import load_sealed, unnamed_reflink
from sandlot_worker.machines.machine import Machine


@dataclass
class _Family:
    # Restores under way, and the VMs that they gave.
    members: int = 0
    sealed_fd: int | None = None
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)


class LayerMemory:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._families: dict[str, _Family] = {}

    @contextmanager
    def expecting(self, layer_id: str) -> Iterator[None]:
        """Covers a restore, from before it waits for its turn."""
        self._families.setdefault(layer_id, _Family()).members += 1
        try:
            yield
        finally:
            self._leave(layer_id)

    def keep_for(self, layer_id: str, machine: Machine) -> None:
        """Later siblings share with this one, for as long as it lives."""
        self._families[layer_id].members += 1
        machine.ended.add_done_callback(lambda _: self._leave(layer_id))

    async def open(self, layer_id: str, memory: Path, *, may_share: bool) -> int:
        """A descriptor for the caller to close."""
        family = self._families[layer_id]
        if family.sealed_fd is None and not (may_share and family.members > 1):
            return await self._reflink(memory)

        def load() -> None:
            family.sealed_fd = load_sealed(memory, "layer-memory")

        async with family.loading:
            if family.sealed_fd is None:
                await in_thread(load)
        assert family.sealed_fd is not None
        return os.dup(family.sealed_fd)

    def close(self) -> None:
        for family in self._families.values():
            _unload(family)

    async def _reflink(self, memory: Path) -> int:
        made: list[int] = []
        try:
            await in_thread(lambda: made.append(unnamed_reflink(memory, self._scratch)))
        except BaseException:
            for fd in made:
                os.close(fd)
            raise
        return made[0]

    def _leave(self, layer_id: str) -> None:
        self._families[layer_id].members -= 1
        if not self._families[layer_id].members:
            _unload(self._families.pop(layer_id))


def _unload(family: _Family) -> None:
    if family.sealed_fd is not None:
        os.close(family.sealed_fd)
        family.sealed_fd = None
