"""Create until running, and until `true` has returned, from each source; pause and wake."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

import msgspec

from bench.bare import Bare
from bench.floor import Pass
from bench.runsc import Runsc
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from sandlot_shared.sizes import Size

RUNSC = "runsc run true"
THROUGH_SHELL = "warm_pool: create + true, through bash"

# The pool holds the default size alone, and a size gets a base snapshot once it is used twice.
_POOLED = Size()
_SNAPSHOTTED = Size(disk_mib=_POOLED.disk_mib + 1)
_NEVER_SEEN = (Size(disk_mib=disk_mib) for disk_mib in count(_POOLED.disk_mib + 2))
_MOST_WARM_UPS = 30
_QUIET_S = 0.1
# Odd, so that boots too go first in turn.
_ROUNDS_PER_BOOT = 9


def measure(
    samples: Samples, stack: Stack, bare: Bare, runsc: Runsc, skeleton: Pass, rounds: int
) -> None:
    """Subjects and baselines take turns, so that drift in the machine's speed hits all alike."""
    for size in (_POOLED, _SNAPSHOTTED):
        bare.prepare_base(size)
    for _ in range(_MOST_WARM_UPS):
        with _create(stack, _SNAPSHOTTED) as box:
            box.run("true")
            if box.source == "base_snapshot":
                break
    runsc.run_true()

    with _create(stack, _POOLED) as sleeper, bare.machine(_POOLED) as bare_sleeper:
        for number in range(rounds):
            _settle(stack, bare)
            with samples.timing(RUNSC) as lap:
                runsc.run_true()
                lap()
            _time_both(samples, stack, bare, "warm_pool", _POOLED, bare_first=False)
            _settle(stack, bare)
            with samples.timing(THROUGH_SHELL) as lap, _create(stack, _POOLED) as box:
                box.run("true", check=True)
                lap()
            _settle(stack, bare)
            _time_after_quiet(samples, "pause", sleeper.pause)
            _time_after_quiet(samples, "wake from pause", sleeper.wake)
            _time_after_quiet(samples, "pause, bare VMM", lambda: bare.run(bare_sleeper.pause()))
            _time_after_quiet(samples, "wake, bare VMM", lambda: bare.run(bare_sleeper.resume()))
            _time_skeleton(samples, skeleton)
            # The second finds the host's caches as the first has left them, and gains a tenth.
            bare_first = number % 2 == 1
            _time_both(samples, stack, bare, "base_snapshot", _SNAPSHOTTED, bare_first)
            if number % _ROUNDS_PER_BOOT == 0:
                _time_both(samples, stack, bare, "boot", next(_NEVER_SEEN), bare_first)

    samples.compare("warm_pool: create", RUNSC, at_most=0.12)
    p90 = samples.percentile("warm_pool: create", 90) / samples.percentile(RUNSC)
    samples.judge(f"warm_pool: create, p90 / {RUNSC}", p90, at_most=0.2)
    samples.compare("warm_pool: create + true", RUNSC, at_most=0.25)
    samples.compare(THROUGH_SHELL, RUNSC)
    samples.compare("warm_pool, bare VMM: start + true", RUNSC)
    for source, at_most in ("warm_pool", None), ("base_snapshot", 1.2), ("boot", None):
        samples.compare(f"{source}: create + true", f"{source}, bare VMM: start + true", at_most)
    for name in ("pause", "wake from pause"):
        samples.compare(name, RUNSC, at_most=0.1)
    _judge_floors(samples)


def _judge_floors(samples: Samples) -> None:
    """What each would take if Sandlot's own logic were free. A clone wakes beside its placement."""
    median, bare = samples.percentile, "warm_pool, bare VMM: start"
    first_command = median(f"{bare} + true") - median(bare)
    floors = {
        "create": median("skeleton: create"),
        "create + true": median("skeleton: create + command") + first_command,
        "pause": median("skeleton: pause") + median("pause, bare VMM"),
        "wake": median("skeleton: pause") + median("wake, bare VMM"),
    }
    for name, floor in floors.items():
        samples.judge(f"floor: {name} / {RUNSC}", floor / median(RUNSC))


def _time_after_quiet(samples: Samples, name: str, step: Callable[[], object]) -> None:
    time.sleep(_QUIET_S)
    with samples.timing(name) as lap:
        step()
        lap()


def _time_skeleton(samples: Samples, skeleton: Pass) -> None:
    time.sleep(_QUIET_S)
    with samples.timing("skeleton: create", "skeleton: create + command") as lap:
        for kind in ("create", "command"):
            skeleton(kind)
            lap()
    _time_after_quiet(samples, "skeleton: pause", partial(skeleton, "pause"))


def _time_both(
    samples: Samples, stack: Stack, bare: Bare, source: str, size: Size, bare_first: bool
) -> None:
    turns = [partial(_time_create, samples, stack), partial(_time_bare, samples, bare)]
    for turn in reversed(turns) if bare_first else turns:
        _settle(stack, bare)
        turn(source, size)


def _time_create(samples: Samples, stack: Stack, source: str, size: Size) -> None:
    with (
        samples.timing(f"{source}: create", f"{source}: create + true") as lap,
        _create(stack, size) as box,
    ):
        assert box.source == source, box.source
        lap()
        box.run(["true"], check=True)
        lap()


def _time_bare(samples: Samples, bare: Bare, source: str, size: Size) -> None:
    with samples.timing(f"{source}, bare VMM: start", f"{source}, bare VMM: start + true") as lap:
        bare.launch_and_run_true(size, source, lap)


def _create(stack: Stack, size: Size) -> Sandbox:
    return Sandbox.create(client=stack.client, **msgspec.structs.asdict(size))


def _settle(stack: Stack, bare: Bare) -> None:
    bare.fill_pool(_POOLED)
    stack.wait_for_pool()
