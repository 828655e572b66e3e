"""What freed memory and deleted files still cost: in a snapshot, and in the host's memory."""

import time

from bench.processes import pss_mib
from bench.samples import Samples, alternating
from bench.stack import Stack
from sandlot import Sandbox

_IDLE = "true"
# Random bytes, since the store compresses.
_USES = {
    "200 MiB of memory freed": "python3 -c 'import os; os.urandom(200 * 2**20)'",
    "100 MiB of files deleted": "head -c 100M /dev/urandom > big; sync; rm big",
}
_FREED_MIB = 1024
_HOLD = f"""python3 -c "
import os, time
held = b'x' * ({_FREED_MIB} * 2**20)
open('full', 'w').write(str(os.getpid()))
time.sleep(600)" """
_WAIT_S = 60


def measure(samples: Samples, ours: Stack, before: Stack, rounds: int) -> None:
    stacks = {"this commit": ours, "before": before}
    for name, stack in stacks.items():
        idle_mib = _stored_mib(stack, _IDLE)
        samples.judge(f"{name}: MiB stored for an idle guest", idle_mib)
        for use, command in _USES.items():
            more_mib = max(_stored_mib(stack, command) - idle_mib, 0)
            samples.judge(f"{name}: MiB more, {use}", more_mib, 16 if stack is ours else None)
    for name in alternating(stacks, rounds):
        with Sandbox.create(client=stacks[name].client) as box:
            box.run("echo hello > note", check=True)
            with samples.timing(f"{name}: suspend of an idle guest") as lap:
                box.suspend()
                lap()
    samples.compare("this commit: suspend of an idle guest", "before: suspend of an idle guest")
    _measure_giving_back(samples, ours)


def _stored_mib(stack: Stack, command: str) -> float:
    with Sandbox.create(client=stack.client) as box:
        box.run(command, check=True)
        return float((box.suspend().result or {})["stored_bytes"]) / 2**20


def _measure_giving_back(samples: Samples, stack: Stack) -> None:
    boxes: dict[str | None, Sandbox] = {}
    # A size gets a base snapshot after its second boot.
    while "base_snapshot" not in boxes:
        box = Sandbox.create(client=stack.client, memory_mib=2 * _FREED_MIB)
        if boxes.setdefault(box.source, box) is not box:
            box.delete()
    peaks_mib = {}
    for source, box in boxes.items():
        box.run(f"{_HOLD} >/dev/null 2>&1 & until [ -s full ]; do sleep 1; done", check=True)
        peaks_mib[source] = pss_mib([stack.vmm_pid(box.id)])
    for box in boxes.values():
        box.run("kill $(cat full)", check=True)
    time.sleep(_WAIT_S)
    for source, box in boxes.items():
        share = (peaks_mib[source] - pss_mib([stack.vmm_pid(box.id)])) / _FREED_MIB
        samples.judge(f"given back of {_FREED_MIB} MiB, from {source}", share, at_least=0.8)
