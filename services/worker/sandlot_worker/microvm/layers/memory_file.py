"""Provides the memory file that a restored VM maps copy-on-write.

QEMU opens that file for writing, so it is never the layer's own. A single VM gets a reflink, which
is ready at once whatever its size. Several VMs from one layer get one sealed copy in memory, which
takes time to fill, and whose pages they share.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_worker.microvm.host.blocking import in_thread
from sandlot_worker.microvm.host.files import load_sealed, unnamed_reflink
from sandlot_worker.microvm.machine import Machine


@dataclass
class _SharedMemory:
    # The restores in progress, plus the live VMs that were restored from the layer.
    members: int = 0
    sealed_fd: int | None = None
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)


class LayerMemory:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._by_layer: dict[str, _SharedMemory] = {}

    @contextmanager
    def expecting(self, layer_id: str) -> Iterator[None]:
        """Counts a restore. Enter it before the semaphore, so that waiting restores count too."""
        self._by_layer.setdefault(layer_id, _SharedMemory()).members += 1
        try:
            yield
        finally:
            self._leave(layer_id)

    def keep_for(self, layer_id: str, machine: Machine) -> None:
        """Keeps the shared copy for later restores, for as long as this machine lives."""
        self._by_layer[layer_id].members += 1
        machine.ended.add_done_callback(lambda _: self._leave(layer_id))

    async def open(self, layer_id: str, memory: Path, *, may_share: bool) -> int:
        """Returns a descriptor of the memory, which the caller must close."""
        shared = self._by_layer[layer_id]
        if shared.sealed_fd is None and not (may_share and shared.members > 1):
            return await self._reflink(memory)

        def load() -> None:
            shared.sealed_fd = load_sealed(memory, "layer-memory")

        async with shared.loading:
            if shared.sealed_fd is None:
                await in_thread(load)
        assert shared.sealed_fd is not None
        return os.dup(shared.sealed_fd)

    def close(self) -> None:
        for shared in self._by_layer.values():
            _unload(shared)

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
        self._by_layer[layer_id].members -= 1
        if not self._by_layer[layer_id].members:
            _unload(self._by_layer.pop(layer_id))


def _unload(shared: _SharedMemory) -> None:
    if shared.sealed_fd is not None:
        os.close(shared.sealed_fd)
        shared.sealed_fd = None
