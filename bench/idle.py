"""What doing nothing costs: the stack alone, and with many idle sandboxes."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bench.processes import percent_of_a_core, pss_mib
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox

SANDBOXES = 100
_WATCH_S = 20
_SETTLE_S = 5
# A shared host's speed drifts by more than idle sandboxes cost. So they are made and deleted
# several times, and the creates with and without them take turns.
_TURNS = 4
_NONE, _MANY = "create beside no sandbox", f"create beside {SANDBOXES} idle ones"


def measure(samples: Samples, stack: Stack, rounds: int) -> None:
    """A sandbox costs its VMM, and an equal share of what the other processes have grown by."""
    each_turn = max(1, rounds // _TURNS)
    at_rest_mib, at_rest_percent = _cost(stack)
    samples.judge("the stack at rest: % of a core", at_rest_percent, at_most=3)
    samples.judge("the stack at rest, with its pool: MiB (PSS)", at_rest_mib)
    services_mib = pss_mib(stack.all_pids() - stack.vmm_pids())

    for turn in range(_TURNS):
        _time_creates(samples, stack, _NONE, each_turn // 2)
        with _idle_sandboxes(stack) as boxes:
            if turn == 0:
                _judge_shares(samples, stack, boxes, services_mib, at_rest_percent)
            _time_creates(samples, stack, _MANY, each_turn)
        _time_creates(samples, stack, _NONE, each_turn - each_turn // 2)
    samples.compare(_MANY, _NONE, at_most=1.3)


@contextmanager
def _idle_sandboxes(stack: Stack) -> Iterator[list[Sandbox]]:
    with ExitStack() as deleting:
        boxes = []
        for _ in range(SANDBOXES):
            boxes.append(box := deleting.enter_context(Sandbox.create(client=stack.client)))
            box.run("true", check=True)
        yield boxes


def _judge_shares(
    samples: Samples,
    stack: Stack,
    boxes: list[Sandbox],
    services_mib: float,
    at_rest_percent: float,
) -> None:
    _, percent = _cost(stack)
    growth_mib = pss_mib(stack.all_pids() - stack.vmm_pids()) - services_mib
    own_mib = pss_mib(stack.vmm_pid(box.id) for box in boxes)
    samples.judge("an idle sandbox: MiB (PSS)", (own_mib + growth_mib) / SANDBOXES, at_most=60)
    samples.judge("an idle sandbox: % of a core", (percent - at_rest_percent) / SANDBOXES, 1)


def _cost(stack: Stack) -> tuple[float, float]:
    stack.wait_for_pool()
    time.sleep(_SETTLE_S)
    percent = sum(percent_of_a_core(stack.all_pids(), _WATCH_S).values())
    return pss_mib(stack.all_pids()), percent


def _time_creates(samples: Samples, stack: Stack, name: str, rounds: int) -> None:
    """Waits first, since the host is still busy after many sandboxes were made or deleted."""
    time.sleep(_SETTLE_S)
    # Untimed: the first create after a wait is slower, and one side waits more often.
    Sandbox.create(client=stack.client).delete()
    for _ in range(rounds):
        stack.wait_for_pool()
        with samples.timing(name) as lap, Sandbox.create(client=stack.client) as box:
            assert box.source == "warm_pool", box.source
            lap()
