"""Where a KVM host departs from Firecracker's production setup and its kernel policy.

These settings belong to the whole host, so Sandlot reports them and changes none.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from sandlot_cli.stack.doctor import Finding

# The host kernels that Firecracker 1.16 is validated on.
_VALIDATED_KERNELS = ("5.10", "6.1", "6.18")
_CPU = "sys/devices/system/cpu"


def check_hardening(root: Path = Path("/")) -> list[Finding]:
    notes = [Finding("note", *each) for each in (*_isolation(root), *_kernel(root))]
    return notes or [Finding("ok", "SMT, KSM and swap are off, and the kernel suits Firecracker")]


def _isolation(root: Path) -> Iterator[tuple[str, str]]:
    if _read(root / _CPU / "smt/active") == "1":
        yield (
            "SMT is on, so a guest may learn what runs on the other thread of its core",
            "If tenants do not trust each other, boot with `nosmt`.",
        )
    if _read(root / "sys/kernel/mm/ksm/run") == "1":
        yield (
            "KSM is on, and the timing of a merged page tells what another guest holds",
            "Write 2 to /sys/kernel/mm/ksm/run, and disable ksmtuned.",
        )
    if _read(root / "proc/swaps").splitlines()[1:]:
        yield (
            "swap is on, so guests' memory can be left on a disk",
            "Run `sudo swapoff -a` and take it out of /etc/fstab, or encrypt it.",
        )
    flaws = sorted((root / _CPU / "vulnerabilities").glob("*"))
    if exposed := [each.name for each in flaws if _read(each).startswith("Vulnerable")]:
        yield (
            f"the CPU has no mitigation for {', '.join(exposed)}",
            "Update the kernel and the microcode, and do not boot with `mitigations=off`.",
        )


def _kernel(root: Path) -> Iterator[tuple[str, str]]:
    series = ".".join(re.findall(r"\d+", _read(root / "proc/sys/kernel/osrelease"))[:2])
    if series not in _VALIDATED_KERNELS:
        yield (
            f"Firecracker's makers do not validate it on Linux {series}",
            f"For production, prefer one of {', '.join(_VALIDATED_KERNELS)}.",
        )
    arguments = _read(root / "proc/cmdline").split()
    # Only x86 has this parameter, and only there does each new VM move a thread between cgroups.
    huge_pages = _read(root / "sys/module/kvm/parameters/nx_huge_pages")
    favors_moves = "favordynmods" in _read(root / "proc/mounts")
    if series == "6.1" and huge_pages not in ("", "never") and not favors_moves:
        remedy = "Run `sudo mount -o remount,favordynmods /sys/fs/cgroup` at each boot"
        if _read(root / _CPU / "vulnerabilities/itlb_multihit") == "Not affected":
            remedy = "Boot with `kvm.nx_huge_pages=never`"
        elif not (root / "sys/fs/cgroup/cgroup.controllers").exists():
            remedy = "Boot with `cgroup_favordynmods=true`"
        yield "Linux 6.1 is slow to create each VM", f"{remedy}."
    has_serial_console = any(re.match(r"console=tty(S|AMA)", each) for each in arguments)
    if has_serial_console and "quiet" not in arguments:
        yield (
            "the kernel logs to a serial console, which slows each restore",
            "Boot with `quiet loglevel=1`.",
        )


def _read(path: Path) -> str:
    """The file's text, or "" if this kernel does not have the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
