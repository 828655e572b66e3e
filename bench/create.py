"""A create from each source beside the bare VMM and runsc, and a pause and a wake."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

import msgspec

from bench.bare import BareVmm
from bench.runsc import Runsc
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from sandlot_shared.domain.sizes import Size

_RUNSC = "runsc run true"

# The size picks the source. The pool holds only the default size, a size gets a base snapshot
# once it has been used twice, and a new size boots.
_POOLED = Size()
_SNAPSHOTTED = Size(disk_mib=_POOLED.disk_mib + 1)
_NEVER_SEEN = (Size(disk_mib=disk_mib) for disk_mib in count(_POOLED.disk_mib + 2))
_MAX_CREATES_UNTIL_SNAPSHOT = 30
_QUIET_S = 0.1
# An odd number, so that the stack and the bare VMM also take turns to boot first.
_ROUNDS_PER_BOOT = 9


def measure(samples: Samples, runsc: Runsc, bare: BareVmm, stack: Stack, rounds: int) -> None:
    """Subjects and baselines take turns, so that drift in the machine's speed hits all alike."""
    for size in (_POOLED, _SNAPSHOTTED):
        bare.prepare_base(size)
    for _ in range(_MAX_CREATES_UNTIL_SNAPSHOT):
        with _create(stack, _SNAPSHOTTED) as box:
            box.run("true")
            if box.source == "base_snapshot":
                break
    runsc.run_true()

    with _create(stack, _POOLED) as sleeper:
        for number in range(rounds):
            _wait_for_pools(stack, bare)
            _time_after_quiet(samples, _RUNSC, runsc.run_true)
            _time_after_quiet(samples, "pause", sleeper.pause)
            _time_after_quiet(samples, "wake from pause", sleeper.wake)
            # Whichever goes second finds the host's caches warm, and is a tenth faster.
            bare_first = number % 2 == 1
            _time_both(samples, stack, bare, "warm_pool", _POOLED, bare_first)
            _time_both(samples, stack, bare, "base_snapshot", _SNAPSHOTTED, bare_first)
            if number % _ROUNDS_PER_BOOT == 0:
                _time_both(samples, stack, bare, "boot", next(_NEVER_SEEN), bare_first)

    samples.compare("warm_pool: create + true", _RUNSC)
    for source, at_most in ("warm_pool", None), ("base_snapshot", 1.2), ("boot", None):
        samples.compare(f"{source}: create + true", f"{source}, bare VMM: start + true", at_most)


def _time_after_quiet(samples: Samples, name: str, step: Callable[[], object]) -> None:
    time.sleep(_QUIET_S)
    with samples.timing(name) as lap:
        step()
        lap()


def _time_both(
    samples: Samples, stack: Stack, bare: BareVmm, source: str, size: Size, bare_first: bool
) -> None:
    turns = [partial(_time_create, samples, stack), partial(_time_bare, samples, bare)]
    for turn in reversed(turns) if bare_first else turns:
        _wait_for_pools(stack, bare)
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


def _time_bare(samples: Samples, bare: BareVmm, source: str, size: Size) -> None:
    with samples.timing(f"{source}, bare VMM: start", f"{source}, bare VMM: start + true") as lap:
        bare.launch_and_run_true(size, source, lap)


def _create(stack: Stack, size: Size) -> Sandbox:
    return Sandbox.create(client=stack.client, **msgspec.structs.asdict(size))


def _wait_for_pools(stack: Stack, bare: BareVmm) -> None:
    bare.fill_pool(_POOLED)
    stack.wait_for_pool()
