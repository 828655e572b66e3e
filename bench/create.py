"""Create until running, and until `true` has returned, from each source."""

from itertools import count

import msgspec

from bench.bare import Bare
from bench.runsc import Runsc
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from sandlot_shared.sizes import Size

RUNSC = "runsc run true"

# The pool holds the default size alone, and a size gets a base snapshot once it is used twice.
_POOLED = Size()
_SNAPSHOTTED = Size(disk_mib=_POOLED.disk_mib + 1)
_NEVER_SEEN = (Size(disk_mib=disk_mib) for disk_mib in count(_POOLED.disk_mib + 2))
_MOST_WARM_UPS = 30


def measure(samples: Samples, stack: Stack, bare: Bare, runsc: Runsc, rounds: int) -> None:
    """Subjects and baselines take turns, so that drift in the machine's speed hits all alike."""
    for size in (_POOLED, _SNAPSHOTTED):
        bare.prepare_base(size)
    for _ in range(_MOST_WARM_UPS):
        with _create(stack, _SNAPSHOTTED) as box:
            box.run("true")
            if box.source == "base_snapshot":
                break
    runsc.run_true()

    for number in range(rounds):
        _settle(stack, bare)
        with samples.timing(RUNSC) as lap:
            runsc.run_true()
            lap()
        _time_both(samples, stack, bare, "warm_pool", _POOLED)
        if number % 3 == 0:
            _time_both(samples, stack, bare, "base_snapshot", _SNAPSHOTTED)
        if number % 12 == 0:
            _time_both(samples, stack, bare, "boot", next(_NEVER_SEEN))

    samples.compare("warm_pool: create", RUNSC, at_most=0.25)
    samples.compare("warm_pool: create + true", RUNSC, at_most=0.5)
    for source in ("warm_pool", "base_snapshot", "boot"):
        samples.compare(f"{source}: create + true", f"{source}, bare VMM: start + true")


def _time_both(samples: Samples, stack: Stack, bare: Bare, source: str, size: Size) -> None:
    _settle(stack, bare)
    with (
        samples.timing(f"{source}: create", f"{source}: create + true") as lap,
        _create(stack, size) as box,
    ):
        assert box.source == source, box.source
        lap()
        box.run("true", check=True)
        lap()
    _settle(stack, bare)
    with samples.timing(f"{source}, bare VMM: start", f"{source}, bare VMM: start + true") as lap:
        bare.launch_and_run_true(size, source, lap)


def _create(stack: Stack, size: Size) -> Sandbox:
    return Sandbox.create(client=stack.client, **msgspec.structs.asdict(size))


def _settle(stack: Stack, bare: Bare) -> None:
    bare.fill_pool(_POOLED)
    stack.wait_for_pool()
