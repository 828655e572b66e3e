"""An emulated machine whose CPU can run KVM. It has no network device, and cgroup v2 alone."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from sandlot_shared.runtime.settings import DEFAULT_CACHE_DIR, HostSettings
from sandlot_worker.microvm.architectures import X86_64
from sandlot_worker.microvm.guest_image import host_tsc_khz
from sandlot_worker.microvm.guest_image.tools import Progress, run
from sandlot_worker.microvm.host.programs import HostError, find_program
from sandlot_worker.microvm.vmm.firecracker_binaries import PROGRAMS
from tests.lab import disks
from tests.lab.suites import CLEAN_UP_S, Outcome, Plan

_MEMORY_MIB = 6144
_SCRATCH_GIB = 64
_BOOT_S = 300
_KERNEL_LOG_LINES = 40
_KERNEL_ARGUMENTS = (
    *("console=ttyS0", "root=/dev/nvme0n1", "rootwait", "rw", "init=/init", "hostname=lab"),
    *("panic=-1", "loglevel=5", "cgroup_no_v1=all", "sysrq_always_enabled", "audit=0"),
    # The emulator reuses translated code only at the same address, and every mitigation slows it.
    *("norandmaps", "nokaslr", "mitigations=off", "init_on_alloc=0", "cryptomgr.notests"),
    # A busy host makes the emulated timers disagree.
    *("tsc=reliable", "no_timer_check", "nowatchdog"),
    # While it runs a nested guest, the emulator can miss a timer's interrupt. With one-shot timers
    # that is the last one, and the machine sleeps for good.
    *("nohz=off", "highres=off"),
)


def run_in_outer_guest(plan: Plan, settings: HostSettings, progress: Progress) -> list[Outcome]:
    """A VMM has no outcome if the guest ended before its tests did."""
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if (platform.machine(), python) != (X86_64.name, disks.PYTHON):
        raise HostError(
            f"KVM does not work here, and the outer guest needs an x86-64 host whose venv has "
            f"{disks.PYTHON}, not {platform.machine()} with {python}"
        )
    cached = disks.ensure_cached_disks(settings, progress)
    # Not /tmp, which can be a tmpfs.
    with tempfile.TemporaryDirectory(prefix="sandlot-lab-", dir="/var/tmp") as name:
        folder = Path(name)
        _make_run_disk(folder, plan)
        _make_scratch_disk(folder / "scratch")
        progress("Booting the outer guest")
        timeout_s = _BOOT_S + len(plan.programs) * (plan.timeout_s + CLEAN_UP_S)
        (folder / "outcomes").touch()
        (folder / "kernel.log").touch()
        try:
            subprocess.run(
                _qemu_command(cached),
                cwd=folder,
                # Where QEMU keeps what the guest writes to the cached disks.
                env=os.environ | {"TMPDIR": name},
                stdin=subprocess.DEVNULL,
                timeout=timeout_s,
            )
        except subprocess.TimeoutExpired:
            progress(f"The outer guest had not ended after {timeout_s} s")
        lines = (folder / "outcomes").read_text().splitlines()
        outcomes = [Outcome(**json.loads(line)) for line in lines]
        if len(outcomes) < len(plan.programs) or any(each.failure for each in outcomes):
            log = (folder / "kernel.log").read_text(errors="replace").splitlines()
            progress("\n".join(["The outer kernel's log ends:", *log[-_KERNEL_LOG_LINES:]]))
        return outcomes


def _make_run_disk(folder: Path, plan: Plan) -> None:
    tree = folder / "tree"
    disks.copy_checkout(tree / "checkout")
    programs = dict(plan.programs)
    if "firecracker" in programs:
        (tree / "bin").mkdir()
        for name in PROGRAMS:
            shutil.copy(Path(programs["firecracker"]).with_name(name), tree / "bin")
        programs["firecracker"] = "/mnt/bin/firecracker"
    (tree / "plan.json").write_text(json.dumps(asdict(replace(plan, programs=programs))))
    environment = {
        "SANDLOT_TEST_PATIENCE_S": "600",
        **{name: value for name, value in os.environ.items() if name.startswith("SANDLOT_TEST_")},
        "LAB_CHECKOUT": str(disks.CHECKOUT),
        "LAB_VENV": sys.prefix,
        "SANDLOT_CACHE_DIR": DEFAULT_CACHE_DIR,
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "COLUMNS": str(shutil.get_terminal_size((100, 24)).columns),
    }
    (tree / "environment").write_text(
        "".join(f"{name}={shlex.quote(value)}\n" for name, value in environment.items())
    )
    disks.pack(tree, folder / "run")


def _make_scratch_disk(disk: Path) -> None:
    with disk.open("wb") as file:
        file.truncate(_SCRATCH_GIB * 1024**3)
    run(["mkfs.btrfs", "--quiet", "--metadata=single", disk])


def _qemu_command(cached: disks.CachedDisks) -> list[str]:
    def drive(file: Path | str, options: str) -> tuple[str, str]:
        return "-drive", f"file={str(file).replace(',', ',,')},format=raw,cache=unsafe,{options}"

    arguments = list(_KERNEL_ARGUMENTS)
    if rate_khz := host_tsc_khz():
        arguments.append(f"tsc_early_khz={rate_khz}")
    return [
        # The guest must not outlive a lab that is killed.
        *(find_program("setpriv"), "--pdeathsig", "KILL", find_program(X86_64.qemu_binary)),
        *("-M", "q35", "-accel", "tcg,tb-size=1024", "-cpu", "max", "-m", str(_MEMORY_MIB)),
        *("-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-kernel", str(cached.kernel), "-append", " ".join(arguments)),
        *("-serial", "file:kernel.log", "-serial", "stdio", "-serial", "file:outcomes"),
        *drive(cached.root, "snapshot=on,if=none,id=root"),
        *("-device", "nvme,drive=root,serial=root"),
        # In the order that init.sh expects: vda to vdd.
        *drive("run", "if=virtio"),
        *drive(cached.venv, "snapshot=on,if=virtio"),
        *drive(cached.guest_image, "snapshot=on,if=virtio"),
        *drive("scratch", "if=virtio,discard=unmap"),
    ]
