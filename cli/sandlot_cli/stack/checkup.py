"""`sandlot doctor`: what this host lacks, and how to mend it. Changes nothing, needs no root."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from sandlot_cli.errors import CliError
from sandlot_cli.stack import ports
from sandlot_cli.stack.configuration import Configuration, configure
from sandlot_cli.stack.data_folder import DataFolder
from sandlot_cli.stack.runtime import Runtime
from sandlot_shared.settings import HostSettings
from sandlot_worker.architectures import UnsupportedArchitecture, host_architecture
from sandlot_worker.host.programs import HostError, find_program, run_program
from sandlot_worker.vmm.firecracker_binaries import find_firecracker
from sandlot_worker.vmm.interface import Vmm
from sandlot_worker.vmm.kvm import KvmTrials

_GIB = 2**30
_WANTED_DISK_GIB = 5
_WANTED_MEMORY_GIB = 2
_CONTROLLERS = ("cpu", "memory", "pids")
_CAPABILITY_BITS = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}


class Finding(NamedTuple):
    level: Literal["ok", "note", "problem"]
    text: str
    remedy: str = ""


def examine(data_dir: Path) -> Iterator[Finding]:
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
    yield _memory()
    yield _data_folder(data_dir)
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
    from sandlot_cli.stack.packages import missing_packages

    if missing := missing_packages(configuration.outside):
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
    """Tried in a network namespace that ends with the trial."""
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
    from sandlot_worker.machines.choice import choose_vmm

    trials = KvmTrials(Path(settings.cache_dir))

    async def as_far_as_known(vmm: Vmm) -> str | None:
        return trials.failure(vmm) or None

    if runtime.is_running() and (summary := runtime.summary()):
        accelerator = summary.accelerator
        text = f"the stack runs {summary.vmm}. {summary.choice_reason}"
    else:
        try:
            choice = asyncio.run(choose_vmm(settings, as_far_as_known))
        except HostError as error:
            return Finding("problem", str(error), "Mend that, or choose another --vmm.")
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


def _data_folder(data_dir: Path) -> Finding:
    try:
        DataFolder(data_dir).check_usable()
    except CliError as error:
        return Finding("problem", error.message)
    except PermissionError:
        return Finding("note", f"cannot look into {data_dir}", "Run `sudo sandlot doctor`.")
    nearest = next(path for path in (data_dir, *data_dir.parents) if path.exists())
    free_gib = shutil.disk_usage(nearest).free / _GIB
    text = f"{free_gib:.0f} GiB free for {data_dir}"
    if free_gib < _WANTED_DISK_GIB:
        return Finding("note", text, f"Free {_WANTED_DISK_GIB} GiB, or choose another --data-dir.")
    return Finding("ok", text)


def _stack(configuration: Configuration, runtime: Runtime) -> Finding:
    if roster := runtime.roster():
        everyone = [roster.supervisor, *roster.processes]
        if dead := [process.name for process in everyone if not process.is_alive()]:
            remedy = "Run `sandlot up --detach`, and read the logs in the data folder."
            return Finding("problem", f"not running: {', '.join(dead)}", remedy)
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
