"""Runs in a guest. Allocates, frees and checks memory and files until /dev/shm/stop exists.

It appends a line to /dev/shm/rounds after each round, and ends at the first wrong byte.
"""

import mmap
import os
import random
from pathlib import Path

chance, held = random.Random(1), {}
Path("churn").mkdir()


def check(slot):
    memory, word = held[slot]
    content = word * (len(memory) // len(word))
    assert memory[:] == content, f"memory {slot} is wrong"
    with open(f"churn/{slot}", "rb") as file:
        # So that the bytes come from the disk.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert file.read() == content[: len(content) // 4], f"file {slot} is wrong"


def allocate(slot):
    word = chance.randbytes(mmap.PAGESIZE)
    memory = mmap.mmap(-1, len(word) * chance.choice((4, 100, 600, 1500)), mmap.MAP_PRIVATE)
    assert memory[::512] == bytes(len(memory) // 512), "new memory is not empty"
    memory[:] = word * (len(memory) // len(word))
    with open(f"churn/{slot}", "wb", buffering=0) as file:
        file.write(memory[: len(memory) // 4])
        os.fsync(file.fileno())
    held[slot] = memory, word


while not Path("/dev/shm/stop").exists():
    if (slot := chance.randrange(16)) in held:
        check(slot)
        held.pop(slot)[0].close()
        Path(f"churn/{slot}").unlink()
    else:
        allocate(slot)
    with open("/dev/shm/rounds", "a") as rounds:
        print(slot, file=rounds)
for slot in held:
    check(slot)
print("all is intact")
