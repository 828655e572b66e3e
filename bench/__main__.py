"""`make bench`. Exits with 1 if a call failed. A missed target is only reported."""

import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import cyclopts
import structlog
from msgspec.structs import replace

from bench import (
    burst,
    cli,
    compose,
    create,
    demand,
    drain,
    e2b,
    egress,
    encryption,
    fetch,
    idle,
    plot,
    reclaim,
    record,
    release,
    sandbox_io,
    scale,
    subscribers,
    suspend,
    template,
    volumes,
)
from bench.bare import BareVmm, bare_vmm
from bench.bucket import distant_bucket
from bench.runsc import Runsc
from bench.samples import Samples
from bench.scale import bulk
from bench.stack import Stack, running_stack
from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.guest_image import ensure_guest_image
from scripts.past_commits import RELEASED, CommitMissing, python_at
from tests.egress.internet import Internet, small_internet

Section = Literal[
    "template",
    "compose",
    "release",
    "create",
    "suspend",
    "reclaim",
    "demand",
    "encryption",
    "fetch",
    "drain",
    "burst",
    "idle",
    "egress",
    "io",
    "volumes",
    "record",
    "e2b",
    "subscribers",
    "ls",
    "up",
    "scale",
    "bulk",
]


class Environment:
    """What one section runs on. Each part starts at its first use and ends with the section."""

    def __init__(self, folder: Path, internet: Internet, before: str, cleanup: ExitStack) -> None:
        self.folder, self.internet, self._cleanup = folder, internet, cleanup
        self._before = before
        self.vmm: str | None = None

    def stack(
        self,
        name: str = "stack",
        python: str = sys.executable,
        bucket: dict[str, str] | None = None,
        **settings: object,
    ) -> Stack:
        settings = self.internet.settings | settings
        starting = running_stack(self.folder / name, settings, python, bucket or {})
        stack = self._cleanup.enter_context(starting)
        self.vmm = "{vmm} {vmm_version} ({accelerator})".format_map(stack.worker())
        # Otherwise the writeback of the new files would stall some commits.
        os.sync()
        return stack

    def bucket(self) -> dict[str, str]:
        return self._cleanup.enter_context(distant_bucket())

    @cached_property
    def released(self) -> str:
        """A Python with the last release's code."""
        return self._cleanup.enter_context(python_at(RELEASED))

    @cached_property
    def before(self) -> str:
        """A Python with the code of `--before`."""
        return self._cleanup.enter_context(python_at(self._before))

    @cached_property
    def bare(self) -> BareVmm:
        settings = replace(load(HostSettings), data_dir=str(self.folder / "bare"))
        return self._cleanup.enter_context(bare_vmm(settings))

    @cached_property
    def runsc(self) -> Runsc:
        return Runsc(self.folder / "runsc", ensure_guest_image(load(HostSettings)).rootfs)


def main(
    *sections: Section, rounds: int = 36, before: str = "2d0b856", picture: Path | None = None
) -> None:
    """Measures these sections, or all of them. Let nothing else run meanwhile.

    Parameters
    ----------
    rounds
        Samples of each quick call. Slow calls get a share of them.
    before
        The commit that the figures for work in bulk are compared with.
    picture
        A PNG file for the latencies of `template`.
    """
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    wanted = [each for each in get_args(Section) if each in sections or not sections]
    if rounds < 1:
        sys.exit("--rounds must be 1 or more")
    if picture and "template" not in wanted:
        sys.exit("--picture needs the section `template`")
    samples, vmm = Samples(), "no VM"
    with ExitStack() as cleanup:
        # Everything below runs in a network namespace with no route out.
        internet = cleanup.enter_context(small_internet(_scratch_folder(cleanup)))
        for section in wanted:
            print(f"{time.strftime('%X')} Measuring {section}", file=sys.stderr)
            try:
                with ExitStack() as ending:
                    environment = Environment(_scratch_folder(ending), internet, before, ending)
                    _measure(section, samples, environment, rounds)
                vmm = environment.vmm or vmm
            except CommitMissing as error:
                print(f"The section {section} {error}", file=sys.stderr)
                samples.fail(f"the section {section}")
            except Exception:
                # The other sections' figures are still worth having.
                traceback.print_exc()
                samples.fail(f"the section {section}")
    machine = f"{os.cpu_count()} cores, {os.uname().machine}, {vmm}"
    print(f"\n{machine}\n")
    samples.report()
    if picture and not samples.has_failures:
        plot.draw(samples, machine, picture)
    sys.exit(1 if samples.has_failures else 0)


def _scratch_folder(cleanup: ExitStack) -> Path:
    # Not in /tmp, which can be a tmpfs, where every fsync is free.
    scratch = tempfile.TemporaryDirectory(prefix="sandlot-bench-", dir="/var/tmp")
    return Path(cleanup.enter_context(scratch))


def _measure(section: Section, samples: Samples, env: Environment, rounds: int) -> None:
    match section:
        case "template":
            template.measure(samples, env.stack(), rounds)
        case "compose":
            with compose.served_image(env.folder) as image:
                stack = env.stack(private_registries=image.registry, pool_size=0, auto_pool_size=0)
                compose.measure(samples, stack, image, max(1, rounds // 18))
        case "release":
            release.measure(samples, env.stack(), env.stack("released", env.released), rounds)
        case "create":
            create.measure(samples, env.runsc, env.bare, env.stack(auto_pool_size=0), rounds)
        case "suspend":
            suspend.measure(samples, env.bare, env.stack(), max(1, rounds * 5 // 12))
        case "reclaim":
            ours = env.stack(pool_size=0, auto_pool_size=0)
            theirs = env.stack("before", env.before, pool_size=0)
            reclaim.measure(samples, ours, theirs, max(1, rounds // 3))
        case "demand":
            demand.measure(samples, env.stack(pool_size=0, auto_pool_window_s=demand.WINDOW_S))
        case "encryption":
            ours, theirs = env.stack(pool_size=0), env.stack("released", env.released, pool_size=0)
            encryption.measure(samples, ours, theirs, max(1, rounds * 5 // 12))
        case "fetch":
            stack = env.stack(bucket=(bucket := env.bucket()), pool_size=0)
            fetch.measure(samples, stack, bucket, max(1, rounds // 7))
        case "drain":
            ours = env.stack(bucket=env.bucket(), pool_size=0)
            theirs = env.stack("before", env.before, env.bucket(), pool_size=0)
            drain.measure(samples, ours, theirs, max(1, rounds // 18))
        case "burst":
            burst.measure(samples, env.bare, env.stack(pool_size=burst.POOL), max(1, rounds // 5))
        case "idle":
            idle.measure(samples, env.stack(), rounds)
        case "egress":
            egress.measure(samples, env.stack(), env.internet, rounds)
        case "io":
            sandbox_io.measure(samples, env.bare, env.stack(), rounds)
        case "volumes":
            volumes.measure(samples, env.stack(), rounds)
        case "record":
            record.measure(samples, env.stack(), rounds)
        case "e2b":
            e2b.measure(samples, env.stack(), rounds)
        case "subscribers":
            subscribers.measure(samples, env.stack(), rounds)
        case "ls":
            cli.measure_ls(samples, env.stack(), rounds)
        case "up":
            cli.measure_up(samples, env.folder, max(1, rounds // 12))
        case "scale":
            scale.measure(samples, env.folder, rounds)
        case "bulk":
            bulk.measure(samples, env.folder, env.before, rounds)


if __name__ == "__main__":
    cyclopts.run(main)
