"""`make test-kvm`. Exits with 1 unless every VMM that had to be tested passed."""

import argparse
import asyncio
import os
import signal
import sys
import tempfile

import structlog
from msgspec.structs import replace

from sandlot_shared.runtime.settings import HostSettings, SettingsError, load
from sandlot_worker.microvm.architectures import host_architecture
from sandlot_worker.microvm.guest_image import ImageBuildError
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.release import release_host
from sandlot_worker.microvm.vm_host import VmHost
from sandlot_worker.microvm.vmm.firecracker_binaries import find_firecracker
from tests.lab.disks import CHECKOUT
from tests.lab.outer_guest import run_in_outer_guest
from tests.lab.suites import Plan, run_suites

_NAMES = {"firecracker": "Firecracker", "qemu": "QEMU"}
_DEFAULT_TESTS = (
    "tests/vmm tests/guest/test_paused_time.py tests/guest/test_durability.py "
    "tests/pressure/test_full_datastore.py tests/stack/test_whole_pass.py"
)


def main() -> bool:
    options, pytest_arguments = _parse_arguments()
    if os.geteuid() != 0:
        raise HostError("the tests need root; run `make test-kvm`")
    os.chdir(CHECKOUT)
    settings = load(HostSettings)
    programs, verdicts = {}, {}
    if options.vmm != "qemu":
        try:
            programs["firecracker"] = str(find_firecracker(settings).folder / "firecracker")
        except HostError as error:
            verdicts["firecracker"] = (
                f"Firecracker was NOT tested: {error}. "
                "Run `sandlot install firecracker`, or set SANDLOT_FIRECRACKER_DIR."
            )
    if options.vmm != "firecracker":
        programs["qemu"] = host_architecture().qemu_binary
    # pytest falls back on these paths when the arguments name none.
    defaults = ["-v", "-o", f"testpaths={_DEFAULT_TESTS}"]
    plan = Plan(programs, [*defaults, *pytest_arguments], options.minutes * 60)

    if not programs:
        outcomes, place = [], ""
    elif _kvm_works(settings):
        outcomes, place = list(run_suites(plan)), "on this host's KVM"
    else:
        outcomes, place = run_in_outer_guest(plan, settings, _say), "on KVM in the outer guest"

    for vmm in programs:
        verdicts[vmm] = f"{_NAMES[vmm]} FAILED: the outer guest ended before the tests did"
    for each in outcomes:
        verdict = f"FAILED {place}: {each.failure}" if each.failure else f"passed {place}"
        verdicts[each.vmm] = f"{_NAMES[each.vmm]} {each.version} {verdict}"
    print("", *verdicts.values(), sep="\n")
    return 0 < len(programs) == sum(not each.failure for each in outcomes)


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m tests.lab",
        usage="%(prog)s [--vmm VMM] [--minutes N] [-- PYTEST ARGUMENTS]",
        description=f"Runs tests on each VMM with KVM. By default: {_DEFAULT_TESTS}",
        allow_abbrev=False,
    )
    parser.add_argument("--vmm", choices=list(_NAMES), help="test only this one")
    parser.add_argument("--minutes", type=int, default=60, help="limit for each VMM (default 60)")
    options, others = parser.parse_known_args()
    return options, [argument for argument in others if argument != "--"]


def _kvm_works(settings: HostSettings) -> bool:
    """Asks the worker's own probe."""

    async def accelerator_of(trial: HostSettings) -> str:
        host = await VmHost.open(trial)
        await host.close()
        return host.accelerator

    with tempfile.TemporaryDirectory(prefix="sandlot-lab-", dir="/var/tmp") as folder:
        trial = replace(
            settings, data_dir=folder, vmm="qemu", accelerator="auto", allow_emulation=True
        )
        try:
            return asyncio.run(accelerator_of(trial)) == "kvm"
        finally:
            release_host(trial)


def _say(text: str) -> None:
    print(f"lab: {text}", flush=True)


if __name__ == "__main__":
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        sys.exit(0 if main() else 1)
    except (HostError, ImageBuildError, SettingsError) as error:
        sys.exit(f"lab: nothing was tested: {error}")
    except KeyboardInterrupt:
        _say("interrupted")
        sys.exit(130)
