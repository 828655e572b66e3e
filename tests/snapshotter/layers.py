"""Synthetic layers in a real layer cache, made the way a worker makes them."""

import ctypes
import os
import random
import shutil

import msgspec
from blake3 import blake3

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DESCRIPTION_FILE, Description, Platform
from sandlot_shared.runtime.files import data_chunks, reflink

PAGE = 4096
MIB = 2**20
PLATFORM = Platform(
    compatibility="c",
    vmm="qemu",
    vmm_version="7.2",
    accelerator="tcg",
    architecture="x86_64",
    cpu="max",
    kernel="6.1",
)
_ZERO_PAGE = bytes(PAGE)


class Layers:
    def __init__(self, layer_cache, seed=1):
        self.layer_cache = layer_cache
        self.random = random.Random(seed)

    def make(self, layer_id, parent=None, public=False, **edits):
        """An edit is (offset, bytes) to write, (offset, count) to punch, or a new length."""
        folder = self.layer_cache.folder(layer_id)
        folder.mkdir()
        changed = {}
        for name, steps in edits.items():
            inherits = parent and (self.layer_cache.folder(parent) / name).exists()
            if inherits:
                reflink(self.layer_cache.folder(parent) / name, folder / name)
            ranges = _edit(folder / name, steps)
            if inherits:
                changed[name] = sorted(ranges)
        has_memory = "memory" in edits
        if has_memory:
            (folder / "device-state").write_bytes(self.random.randbytes(10_001))
        description = Description(
            id=layer_id,
            public=public,
            parent=parent,
            parent_is_public=bool(parent) and self.layer_cache.describe(parent).public,
            changed=changed,
            size=Size() if has_memory else None,
            platform=PLATFORM if has_memory else None,
        )
        (folder / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
        return layer_id

    def make_base(self, memory_bytes=16 * MIB, disk_bytes=16 * MIB):
        self.make("image", public=True, disk=[disk_bytes, self.noise(0, 3 * MIB)])
        memory = [memory_bytes, self.noise(0, 3 * MIB)]
        return self.make("base", "image", True, memory=memory, disk=[self.noise(MIB, PAGE)])

    def noise(self, offset, length):
        return offset, self.random.randbytes(length)

    def pages(self, count, within):
        return [
            self.noise(n * PAGE, PAGE) for n in self.random.sample(range(within // PAGE), count)
        ]

    def churn(self, within):
        """Scattered pages, an unaligned write, written zeros and a hole."""
        at = [self.random.randrange(within - MIB) for _ in range(3)]
        return [
            *self.pages(self.random.randrange(200), within),
            self.noise(at[0], self.random.randrange(1, 300_000)),
            (at[1], bytes(self.random.randrange(1, 100_000))),
            (at[2], self.random.randrange(1, MIB)),
        ]

    def contents(self, layer_id):
        """A digest of each file, the same whether its zeros are holes or not."""
        names = ("memory", "device-state", "disk")
        paths = [self.layer_cache.folder(layer_id) / name for name in names]
        return {path.name: _digest(path) for path in paths if path.exists()}

    def evict(self, *layer_ids):
        for layer_id in layer_ids or os.listdir(self.layer_cache.root):
            shutil.rmtree(self.layer_cache.folder(layer_id))


def _edit(path, steps):
    fd = os.open(path, os.O_RDWR | os.O_CREAT)
    ranges = []
    for step in steps:
        if isinstance(step, int):
            os.ftruncate(fd, step)
        elif isinstance(step[1], int):
            assert ctypes.CDLL(None).fallocate(fd, 3, *map(ctypes.c_int64, step)) == 0
            ranges.append(step)
        else:
            ranges.append((step[0], os.pwrite(fd, step[1], step[0])))
    os.close(fd)
    return ranges


def _digest(path):
    digest = blake3()
    with path.open("rb") as file:
        for offset, data in data_chunks(file.fileno()):
            for start in range(0, len(data), PAGE):
                if not _ZERO_PAGE.startswith(page := data[start : start + PAGE]):
                    digest.update(b"%d:" % (offset + start) + page)
    return path.stat().st_size, digest.hexdigest()
