"""`make bench`. Exits with 1 if anything failed or a target was missed."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Literal

import cyclopts
import structlog
from msgspec.structs import replace

from bench import create, e2b, egress, inside, scale, subscribers, suspend
from bench.bare import bare_host
from bench.runsc import Runsc
from bench.samples import Samples
from bench.stack import running_stack
from sandlot_shared.settings import HostSettings, load
from sandlot_worker.guest_image import ensure_guest_image
from tests.egress.internet import small_internet

Section = Literal["create", "suspend", "egress", "inside", "e2b", "subscribers", "scale"]


def main(rounds: int = 36, only: Section | None = None) -> None:
    """Let nothing else run meanwhile."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    samples = Samples()
    vmm = "no VM" if only == "scale" else _measure_with_vms(samples, rounds, only)
    if only in (None, "scale"):
        scale.measure(samples, rounds)
    print(f"\n{os.cpu_count()} cores, {os.uname().machine}, {vmm}\n")
    sys.exit(0 if samples.report() else 1)


def _measure_with_vms(samples: Samples, rounds: int, only: Section | None) -> str:
    """Returns which VMM it was."""
    settings = load(HostSettings)
    # Not /tmp, which can be a tmpfs: that would make every fsync free.
    with tempfile.TemporaryDirectory(prefix="sandlot-bench-", dir="/var/tmp") as scratch:
        folder = Path(scratch)
        with (
            small_internet(folder) as internet,
            running_stack(folder, internet.settings) as stack,
            bare_host(replace(settings, data_dir=str(folder / "bare"))) as bare,
        ):
            worker = stack.worker()
            if only in (None, "create"):
                runsc = Runsc(folder / "runsc", ensure_guest_image(settings).rootfs)
                os.sync()
                create.measure(samples, stack, bare, runsc, rounds)
            if only in (None, "suspend"):
                suspend.measure(samples, stack, bare, max(1, rounds * 5 // 12))
            if only in (None, "egress"):
                egress.measure(samples, stack, internet, rounds)
            if only in (None, "inside"):
                inside.measure(samples, stack, bare, rounds)
            if only in (None, "e2b"):
                e2b.measure(samples, stack, rounds)
            if only in (None, "subscribers"):
                subscribers.measure(samples, stack, rounds)
    return f"{worker['vmm']} {worker['vmm_version']} ({worker['accelerator']})"


cyclopts.run(main)
