"""Makes layers and machines from them, and checks what a layer claims."""

import asyncio
import os
import uuid

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import LayerCache
from sandlot_shared.runtime.files import data_chunks
from tests.vm_fixtures import new_sandbox_id, output_of

BLOCK = 4096
IDENTITY = "hostname; cat /etc/machine-id"
# Counts in a shell's variable, and writes each count to a file that it keeps open.
_COUNTER = """
mkfifo /dev/shm/ask /dev/shm/answer
(exec 3>~/counts; n=0
 while read < /dev/shm/ask; do n=$((n+1)); echo -n "$n " >&3; echo $n > /dev/shm/answer; done
) >/dev/null 2>&1 &
"""


async def start_counter(machine):
    await output_of(machine.agent, _COUNTER)


async def count(machine):
    return int(await output_of(machine.agent, "echo > /dev/shm/ask; cat /dev/shm/answer"))


class Bench:
    def __init__(self, host, settings):
        self.host = host
        self.layer_cache = LayerCache(settings.data_dir)
        self._machines = []

    def keep(self, machine):
        self._machines.append(machine)
        return machine

    async def launch(self, size=None):
        return self.keep(await self.host.launch(new_sandbox_id(), size or Size()))

    async def capture(self, machine, then_resume=True):
        layer = uuid.uuid4().hex
        await self.host.capture(machine, layer, then_resume=then_resume)
        return layer

    async def wake(self, machine, layer, memory=True):
        await machine.destroy()
        return self.keep(
            await self.host.restore(
                machine.sandbox_id, layer, "woken", memory=memory, new_identity=False
            )
        )

    async def child(self, layer):
        return self.keep(
            await self.host.restore(new_sandbox_id(), layer, "", memory=True, new_identity=True)
        )

    async def clear(self):
        await asyncio.gather(*(machine.destroy() for machine in self._machines))
        await self.host.evict_layers(self.host.layers())

    def check_changes(self, layer, parent, files=("disk", "memory")):
        """Compares whole files. Gives the bytes that the layer claims to have changed in each."""
        description = self.layer_cache.describe(layer)
        assert description.parent == parent
        assert sorted(description.changed) == sorted(files)
        for name, ranges in description.changed.items():
            assert ranges == sorted(ranges)
            claimed = {at for start, n in ranges for at in range(start, start + n, BLOCK)}
            ours, theirs = (self.layer_cache.folder(each) / name for each in (layer, parent))
            assert differing_blocks(ours, theirs) <= claimed
        return {name: sum(n for _, n in ranges) for name, ranges in description.changed.items()}


def differing_blocks(one, other):
    """Only where both files have a hole is nothing read."""
    found = set()
    with one.open("rb") as first, other.open("rb") as second:
        for ours, theirs in ((first, second), (second, first)):
            for offset, data in data_chunks(ours.fileno()):
                before = os.pread(theirs.fileno(), len(data), offset).ljust(len(data), b"\0")
                if data != before:
                    found.update(
                        offset + at
                        for at in range(0, len(data), BLOCK)
                        if data[at : at + BLOCK] != before[at : at + BLOCK]
                    )
    return found
