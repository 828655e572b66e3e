"""Suspend, wake and fork: their cost should follow what changed, not the size of the guest."""

from bench.bare import BareVmm
from bench.processes import status_mib
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from sandlot_shared.domain.sizes import Size

_CHANGED_MIB = 20
_SIZES_MIB = (512, 4096)
_CHANGE = f"dd if=/dev/urandom of=/dev/shm/changed bs=1M count={_CHANGED_MIB} conv=notrunc"
_LARGE_MIB = 1024


def measure(samples: Samples, bare: BareVmm, stack: Stack, rounds: int) -> None:
    # Untimed: a sandbox's first suspend also stores its template and all that its boot touched.
    boxes = {mib: Sandbox.create(client=stack.client, memory_mib=mib) for mib in _SIZES_MIB}
    for box in boxes.values():
        box.suspend()
    small, large = _SIZES_MIB
    # These sizes have no pool, so the bare VMM restores a base snapshot each time.
    restored = {mib: Size(memory_mib=mib, disk_mib=Size().disk_mib + 1) for mib in _SIZES_MIB}
    for size in restored.values():
        bare.prepare_base(size)
    stored_mib = []

    for _ in range(rounds):
        for mib, box in boxes.items():
            stack.wait_for_pool()
            with samples.timing(f"wake, {mib} MiB", f"wake, {mib} MiB: wake + true") as lap:
                box.wake()
                lap()
                box.run(["true"], check=True)
                lap()
            box.run(_CHANGE, check=True)
            with samples.timing(f"suspend, {mib} MiB: until stored") as lap:
                result = box.suspend().result or {}
                lap()
                samples.add(f"suspend, {mib} MiB: frozen for the capture", result["frozen_ms"])
                stored_mib.append(result["stored_bytes"] / 2**20)
            stack.wait_for_pool()
            baseline = f"wake, {mib} MiB, bare VMM: restore"
            with samples.timing(baseline, f"{baseline} + true") as lap:
                bare.launch_and_run_true(restored[mib], "base_snapshot", lap)

    _measure_forks(samples, stack, boxes[small], max(1, rounds // 3))
    boxes[large].run(f"head -c {_LARGE_MIB}M /dev/urandom > large", check=True)
    boxes[large].suspend()

    samples.compare(
        f"suspend, {large} MiB: until stored", f"suspend, {small} MiB: until stored", 1.5
    )
    samples.judge("most stored by a suspend / changed", max(stored_mib) / _CHANGED_MIB, 2)
    for mib in _SIZES_MIB:
        wake = f"wake, {mib} MiB"
        samples.compare(f"{wake}: wake + true", f"{wake}, bare VMM: restore + true", at_most=1.3)
    label = f"snapshotter's peak MiB, after storing {_LARGE_MIB} MiB"
    samples.judge(label, status_mib(stack.pid("snapshotter"), "VmHWM"), 200)


def _measure_forks(samples: Samples, stack: Stack, parent: Sandbox, rounds: int) -> None:
    for _ in range(rounds):
        for count in (1, 10):
            parent.run(_CHANGE, check=True)
            stack.wait_for_pool()
            with samples.timing(f"fork, {count:2}: until all run") as lap:
                children = parent.fork(count=count)
                lap()
                for child in children:
                    child.delete()
