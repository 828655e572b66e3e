"""A create with a volume, a volume's reads and writes, and the bytes that a commit stores."""

import os

from bench.samples import Samples, alternating
from bench.stack import Stack
from sandlot import Sandbox

_DATASET_MIB = 1024
_IO_MIB = 128
_PLACES = {"root disk": "/home/user", "volume": "/work"}
_READ_FIRST = {"a volume": "/data/part1", "no volume": "/etc/debian_version"}
# Each with the bytes that it changes. All are random, so compression cannot help.
_CHANGES = {
    "one new file": ("head -c 32M /dev/urandom > new", 32 * 2**20),
    "a file rewritten": ("head -c 32M /dev/urandom > new", 32 * 2**20),
    "500 small files": (
        "mkdir small; head -c 4000K /dev/urandom | split -b 8K - small/",
        4000 * 1024,
    ),
    "100 scattered pages": (
        "for n in $(seq 100); do dd if=/dev/urandom of=new bs=4K count=1 seek=$((n * 77)) "
        "conv=notrunc status=none; done",
        100 * 4096,
    ),
}


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    _measure_creates(samples, stack, rounds)
    stack.client.volumes.create("work")
    with _create(stack, "work", "/work") as box:
        _measure_commits(samples, stack, box)
        _measure_io(samples, box, max(1, rounds // 4))


def _create(stack: Stack, name: str, path: str, read_only: bool = False) -> Sandbox:
    mount = {"name": name, "path": path, "read_only": read_only}
    return Sandbox.create(client=stack.client, volumes=[mount])


def _measure_creates(samples: Samples, stack: Stack, rounds: int) -> None:
    stack.client.volumes.create("dataset", size_mib=_DATASET_MIB)
    with _create(stack, "dataset", "/data") as writer:
        writer.files.write("/data/part1", os.urandom(32 * 2**20))
        writer.run("for n in $(seq 2 29); do cp /data/part1 /data/part$n; done", check=True)
    for name in alternating(_READ_FIRST, rounds):
        stack.wait_for_pool()
        with samples.timing(f"{name}: create", f"{name}: create + read") as lap:
            if name == "a volume":
                box = _create(stack, "dataset", "/data", read_only=True)
            else:
                box = Sandbox.create(client=stack.client)
            lap()
            with box:
                box.run(["head", "-c", "1", _READ_FIRST[name]], check=True)
                lap()
                assert box.source == "warm_pool", box.source
    samples.compare("a volume: create + read", "no volume: create + read", at_most=2)


def _measure_commits(samples: Samples, stack: Stack, box: Sandbox) -> None:
    stack.client.volumes.commit("work")
    for name, (script, changed_bytes) in _CHANGES.items():
        box.run(script, cwd="/work", check=True)
        result = stack.client.volumes.commit("work").result or {}
        samples.judge(
            f"stored / changed, {name}", result["stored_bytes"] / changed_bytes, at_most=2
        )


def _measure_io(samples: Samples, box: Sandbox, rounds: int) -> None:
    for place in alternating(_PLACES, rounds):
        file = f"{_PLACES[place]}/large"
        box.run(f"rm -f {file}; sync", check=True)
        with samples.timing(f"{place}: write") as lap:
            box.run(f"dd if=/dev/zero of={file} bs=1M count={_IO_MIB} conv=fsync", check=True)
            lap()
        box.run("echo 1 > /proc/sys/vm/drop_caches", user="root", check=True)
        with samples.timing(f"{place}: read") as lap:
            box.run(f"dd if={file} of=/dev/null bs=1M", check=True)
            lap()
    for work in ("read", "write"):
        speed = samples.percentile(f"root disk: {work}") / samples.percentile(f"volume: {work}")
        samples.judge(f"a volume's speed / the root disk's, {work}", speed, at_least=0.9)
