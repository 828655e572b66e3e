"""What doing nothing costs: the stack alone, and with many idle sandboxes."""

import time

from bench.processes import percent_of_a_core, pss_mib
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox

SANDBOXES = 100
_WATCH_S = 20
_SETTLE_S = 5


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    """A sandbox's share is its VMM's, and a hundredth of what all else has grown by."""
    none, many = "create beside no sandbox", f"create beside {SANDBOXES} idle ones"
    _time_creates(samples, stack, none, rounds // 2)
    at_rest_mib, at_rest_percent = _cost(stack)
    samples.judge("the stack at rest: % of a core", at_rest_percent, at_most=3)
    samples.judge("the stack at rest, with its pool: MiB (PSS)", at_rest_mib)
    services_mib = pss_mib(stack.all_pids() - stack.vmm_pids())

    boxes = []
    for _ in range(SANDBOXES):
        boxes.append(box := Sandbox.create(client=stack.client))
        box.run("true", check=True)
    _, percent = _cost(stack)
    growth_mib = pss_mib(stack.all_pids() - stack.vmm_pids()) - services_mib
    own_mib = pss_mib(stack.vmm_pid(box.id) for box in boxes)
    samples.judge("an idle sandbox: MiB (PSS)", (own_mib + growth_mib) / SANDBOXES, at_most=60)
    samples.judge("an idle sandbox: % of a core", (percent - at_rest_percent) / SANDBOXES, 1)
    _time_creates(samples, stack, many, rounds)
    for box in boxes:
        box.delete()

    _time_creates(samples, stack, none, rounds - rounds // 2)
    samples.compare(many, none, at_most=1.3)


def _cost(stack: Stack) -> tuple[float, float]:
    stack.wait_for_pool()
    time.sleep(_SETTLE_S)
    percent = sum(percent_of_a_core(stack.all_pids(), _WATCH_S).values())
    return pss_mib(stack.all_pids()), percent


def _time_creates(samples: Samples, stack: Stack, name: str, rounds: int) -> None:
    for _ in range(rounds):
        stack.wait_for_pool()
        with samples.timing(name) as lap, Sandbox.create(client=stack.client) as box:
            assert box.source == "warm_pool", box.source
            lap()
