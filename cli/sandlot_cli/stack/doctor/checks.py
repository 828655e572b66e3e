"""Finds what this host lacks and says how to fix it. It changes nothing and needs no root."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import Configuration, configure
from sandlot_cli.stack.doctor import Finding
from sandlot_cli.stack.doctor.hardening import check_hardening
from sandlot_cli.stack.doctor.storage import check_storage
from sandlot_cli.stack.host import ports
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_cli.stack.up.readiness import own_api, readiness_problem
from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.architectures import UnsupportedArchitecture, host_architecture
from sandlot_worker.microvm.host.programs import HostError, find_program, run_program
from sandlot_worker.microvm.vmm.firecracker_binaries import find_firecracker
from sandlot_worker.microvm.vmm.interface import Vmm
from sandlot_worker.microvm.vmm.kvm import KvmProbes

_GIB = 2**30
_WANTED_MEMORY_GIB = 2
_CONTROLLERS = ("cpu", "memory", "pids")
_CAPABILITY_BITS = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}


def run_checks(data_dir: Path) -> Iterator[Finding]:
    try:
        yield Finding("ok", f"Linux on {host_architecture().name}")
        configuration = configure(data_dir)
    except UnsupportedArchitecture as error:
        yield Finding("problem", str(error), "Use another machine.")
        return
    except CliError as error:
        yield Finding("problem", error.message, "Correct or unset that setting.")
        return
    yield _privileges()
    yield _packages(configuration)
    yield _device("/dev/net/tun", "tun")
    yield _device("/dev/loop-control", "loop")
    yield _btrfs()
    yield _nftables()
    yield _cgroups()
    yield _firecracker(configuration.host)
    yield _vmm(configuration.host, Runtime(data_dir))
    if os.path.exists("/dev/kvm"):
        yield from check_hardening()
    yield _memory()
    yield from check_storage(configuration)
    yield _stack(configuration, Runtime(data_dir))


def _privileges() -> Finding:
    if os.geteuid() != 0 and not shutil.which("sudo"):
        return Finding("problem", "not root, and no sudo", "Run as root, or install sudo.")
    # The bounding set is what root has, or would have after sudo.
    bounds = int(_field("/proc/self/status", "CapBnd"), 16)
    if lacking := [name for name, bit in _CAPABILITY_BITS.items() if not bounds >> bit & 1]:
        remedy = "Run on the host itself, or in a privileged container."
        return Finding("problem", f"root lacks {' and '.join(lacking)}", remedy)
    return Finding("ok", "root" if os.geteuid() == 0 else "sudo is installed")


def _packages(configuration: Configuration) -> Finding:
    # Imported here: the list of packages can be made only for a supported architecture.
    from sandlot_cli.stack.host.packages import manual_steps, missing_packages

    missing = missing_packages(configuration.external)
    if steps := manual_steps(missing):
        return Finding("problem", steps, "Then run `sandlot up --install-deps`.")
    if missing:
        text = f"missing packages: {', '.join(missing)}"
        return Finding("problem", text, "Run `sandlot up --install-deps`.")
    return Finding("ok", "every package is installed")


def _device(path: str, module: str) -> Finding:
    if os.path.exists(path):
        return Finding("ok", path)
    remedy = f"Run `sudo modprobe {module}`; in a container, pass the device in."
    return Finding("problem", f"{path} is missing", remedy)


def _btrfs() -> Finding:
    modules = Path("/lib/modules", os.uname().release, "kernel/fs/btrfs")
    if "btrfs" in Path("/proc/filesystems").read_text().split() or modules.exists():
        return Finding("ok", "the kernel has btrfs")
    remedy = "Install the kernel's extra modules, then run `sudo modprobe btrfs`."
    return Finding("problem", "the kernel has no btrfs", remedy)


def _nftables() -> Finding:
    """Adds a table in a throwaway network namespace, which leaves the host's rules alone."""
    remedy = "Run `sandlot up --install-deps`, and `sudo modprobe nf_tables`."
    # A user namespace stands in for root.
    namespaces = ["--net"] if os.geteuid() == 0 else ["--net", "--map-root-user"]
    try:
        run_program("unshare", *namespaces, find_program("nft"), "add table inet trial")
    except HostError as error:
        if os.geteuid() != 0 and str(error).startswith("unshare failed"):
            return Finding("note", "cannot try nftables without root", "Run `sudo sandlot doctor`.")
        return Finding("problem", f"nftables does not work: {error}", remedy)
    return Finding("ok", "nftables works")


def _cgroups() -> Finding:
    root = Path("/sys/fs/cgroup")
    unified = root / "cgroup.controllers"
    offered = unified.read_text().split() if unified.exists() else []
    if lacking := [
        name for name in _CONTROLLERS if name not in offered and not (root / name).is_dir()
    ]:
        remedy = f"Mount /sys/fs/cgroup, and boot with `cgroup_enable={lacking[0]}`."
        return Finding("problem", f"no cgroup can limit {' or '.join(lacking)}", remedy)
    return Finding("ok", f"cgroups v{2 if offered else 1} can limit {', '.join(_CONTROLLERS)}")


def _firecracker(settings: HostSettings) -> Finding:
    try:
        found = find_firecracker(settings)
    except HostError as error:
        remedy = "On a host with KVM, run `sandlot install firecracker`."
        return Finding("note", f"no usable Firecracker: {error}", remedy)
    return Finding("ok", f"Firecracker {found.version} and its jailer, in {found.folder}")


def _vmm(settings: HostSettings, runtime: Runtime) -> Finding:
    from sandlot_worker.microvm.vmm.selection import choose_vmm

    trials = KvmProbes(Path(settings.cache_dir))

    async def recorded_failure(vmm: Vmm) -> str | None:
        return trials.failure(vmm) or None

    if runtime.is_running() and (summary := runtime.summary()):
        accelerator = summary.accelerator
        text = f"the stack runs {summary.vmm}. {summary.choice_reason}"
    else:
        try:
            choice = asyncio.run(choose_vmm(settings, recorded_failure))
        except HostError as error:
            return Finding("problem", str(error), "Fix that, or choose another --vmm.")
        accelerator = choice.vmm.accelerator
        text = f"the stack will run {choice.vmm.name}. {choice.reason}"
        if accelerator == "kvm" and trials.failure(choice.vmm) is None:
            return Finding("note", text, "That is untried: `sandlot up` boots a guest to see.")
    if accelerator == "tcg":
        remedy = "For speed and isolation, use bare metal or a VM with nested virtualisation."
        return Finding("note", text, remedy)
    return Finding("ok", text)


def _memory() -> Finding:
    free_gib = int(_field("/proc/meminfo", "MemAvailable")) * 1024 / _GIB
    text = f"{free_gib:.1f} GiB of memory available"
    if free_gib < _WANTED_MEMORY_GIB:
        return Finding("note", text, "Free some, or start with a smaller --pool.")
    return Finding("ok", text)


def _stack(configuration: Configuration, runtime: Runtime) -> Finding:
    if roster := runtime.roster():
        everyone = [roster.supervisor, *roster.processes]
        if dead := [process.name for process in everyone if not process.is_alive()]:
            remedy = "Run `sandlot up --detach`, and read the logs in the data folder."
            return Finding("problem", f"not running: {', '.join(dead)}", remedy)
        if (summary := runtime.summary()) and any(each.name == "api" for each in everyone):
            with own_api(summary.own_url) as api:
                if trouble := readiness_problem(api):
                    return Finding("problem", f"the stack runs, but {trouble}")
        return Finding("ok", "the stack is running")
    address = ports.join_address(*configuration.listen)
    try:
        ports.check_free(*configuration.listen)
    except OSError as error:
        text = f"cannot listen on {address}: {ports.reason(error)}"
        return Finding("problem", text, "Give `sandlot up` another --listen.")
    return Finding("ok", f"{address} is free")


def _field(path: str, name: str) -> str:
    lines = Path(path).read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{name}:"))
