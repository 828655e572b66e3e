"""`make bench`. Exits with 1 if anything failed or a target was missed."""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal, get_args

import cyclopts
import structlog
from msgspec.structs import replace

from bench import (
    burst,
    commands,
    create,
    e2b,
    egress,
    floor,
    idle,
    inside,
    plot,
    profile,
    scale,
    subscribers,
    suspend,
)
from bench.bare import Bare, bare_host
from bench.runsc import Runsc
from bench.samples import Samples
from bench.stack import Stack, running_stack
from sandlot_shared.settings import HostSettings, load
from sandlot_worker.guest_image import ensure_guest_image
from tests.collector import collector
from tests.egress.internet import Internet, small_internet

OnDefaultStack = Literal[
    "create", "ls", "idle", "suspend", "egress", "inside", "e2b", "subscribers"
]
Section = Literal[OnDefaultStack, "burst", "profile", "up", "scale"]


def main(*sections: Section, rounds: int = 36, picture: Path | None = None) -> None:
    """Measures these sections, or all. Let nothing else run meanwhile.

    Parameters
    ----------
    picture
        A PNG file for the latencies of `create`.
    """
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    wanted, samples = set(sections or get_args(Section)), Samples()
    if picture and "create" not in wanted:
        sys.exit("--picture needs the section `create`")
    vmm = "no VM" if wanted == {"scale"} else _measure_with_vms(samples, rounds, wanted)
    if _begins("scale", wanted):
        scale.measure(samples, rounds)
    machine = f"{os.cpu_count()} cores, {os.uname().machine}, {vmm}"
    print(f"\n{machine}\n")
    passed = samples.report()
    if picture:
        plot.draw(samples, machine, picture)
    sys.exit(0 if passed else 1)


def _begins(section: Section, wanted: set[str]) -> bool:
    """Says so, since the figures come only at the end."""
    if section in wanted:
        print(f"{time.strftime('%X')} Measuring {section}", file=sys.stderr)
    return section in wanted


def _measure_with_vms(samples: Samples, rounds: int, wanted: set[str]) -> str:
    """Returns which VMM it was. One stack runs at a time."""
    # Not /tmp, which can be a tmpfs: that would make every fsync free.
    with tempfile.TemporaryDirectory(prefix="sandlot-bench-", dir="/var/tmp") as scratch:
        folder = Path(scratch)
        settings = replace(load(HostSettings), data_dir=str(folder / "bare"))
        with small_internet(folder) as internet, bare_host(settings) as bare:
            if wanted.intersection(get_args(OnDefaultStack)):
                with running_stack(folder, internet.settings) as stack:
                    _measure_on_default_stack(samples, stack, bare, internet, rounds, wanted)
            if _begins("burst", wanted):
                with running_stack(folder / "burst", {"pool_size": burst.POOL}) as stack:
                    burst.measure(samples, stack, bare, max(1, rounds // 5))
            if _begins("profile", wanted):
                with (
                    collector() as collected,
                    running_stack(folder / "traced", {"otlp_endpoint": collected.url}) as stack,
                ):
                    profile.measure(samples, stack, collected.spans, rounds)
            if _begins("up", wanted):
                commands.measure_up(samples, folder / "up", max(1, rounds // 12))
            return bare.vmm


def _measure_on_default_stack(
    samples: Samples, stack: Stack, bare: Bare, internet: Internet, rounds: int, wanted: set[str]
) -> None:
    # Or the writing back of new files would stall some commits.
    os.sync()
    if _begins("create", wanted):
        rootfs = ensure_guest_image(load(HostSettings)).rootfs
        runsc = Runsc(stack.data_dir.with_name("runsc"), rootfs)
        with floor.skeleton(stack.data_dir.with_name("floor")) as skeleton:
            os.sync()
            create.measure(samples, stack, bare, runsc, skeleton, rounds)
    if _begins("ls", wanted):
        commands.measure_ls(samples, stack, rounds)
    if _begins("idle", wanted):
        idle.measure(samples, stack, rounds)
    if _begins("suspend", wanted):
        suspend.measure(samples, stack, bare, max(1, rounds * 5 // 12))
    if _begins("egress", wanted):
        egress.measure(samples, stack, internet, rounds)
    if _begins("inside", wanted):
        inside.measure(samples, stack, bare, rounds)
    if _begins("e2b", wanted):
        e2b.measure(samples, stack, rounds)
    if _begins("subscribers", wanted):
        subscribers.measure(samples, stack, rounds)


cyclopts.run(main)
