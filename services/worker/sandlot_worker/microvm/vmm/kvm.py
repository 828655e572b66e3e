"""Remembers whether KVM works on this host, and describes the host's CPU.

/dev/kvm may open and create a VM that cannot run a kernel. So the probe is a real boot.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from sandlot_shared.runtime.processes import boot_id
from sandlot_worker.microvm.architectures import X86_64, host_architecture
from sandlot_worker.microvm.host.files import write_atomically
from sandlot_worker.microvm.vmm import cpuid
from sandlot_worker.microvm.vmm.interface import Vmm

# A boot takes about a second where KVM works. If it needs longer than this, emulation is as fast.
PROBE_TIMEOUT_S = 6

_CPUINFO = Path("/proc/cpuinfo")
_MODEL_FIELDS = ("vendor_id", "model name", "CPU implementer", "CPU part")
_FLAG_FIELDS = ("flags", "Features")


class _ProbeResults(msgspec.Struct):
    """Valid until the host restarts."""

    boot_id: str
    # For each VMM that was tried, why it failed. Empty if it booted.
    failures: dict[str, str]


class KvmProbes:
    def __init__(self, cache_dir: Path) -> None:
        self._file = cache_dir / "kvm-probe.json"

    def failure(self, vmm: Vmm) -> str | None:
        """Why the VMM's probe failed. Empty if it passed, and None if it has not run."""
        if not os.path.exists("/dev/kvm"):
            return "there is no /dev/kvm"
        return self._read().failures.get(_probe_key(vmm))

    def record(self, vmm: Vmm, failure: str) -> None:
        probes = self._read()
        probes.failures[_probe_key(vmm)] = failure
        write_atomically(self._file, msgspec.json.encode(probes))
        self._file.chmod(0o644)  # `doctor` reads it without root.

    def _read(self) -> _ProbeResults:
        with suppress(OSError, msgspec.DecodeError):
            probes = msgspec.json.decode(self._file.read_bytes(), type=_ProbeResults)
            if probes.boot_id == boot_id():
                return probes
        return _ProbeResults(boot_id(), {})


def _probe_key(vmm: Vmm) -> str:
    return f"{vmm.compatibility} {vmm.version}"


def host_cpu_model() -> str:
    return _cpuinfo(*_MODEL_FIELDS)


def host_cpu_name() -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", host_cpu_model(), re.MULTILINE))
    return facts.get("model name") or f"{facts.get('CPU implementer')}:{facts.get('CPU part')}"


def guest_cpu_features() -> str:
    """The features that KVM offers to guests. Empty without access to KVM."""
    if host_architecture() is not X86_64:
        # On arm64 the line holds only what the hardware offers to programs.
        return " ".join(sorted(_cpuinfo("Features").partition(":")[2].split()))
    try:
        return " ".join(sorted(cpuid.supported_features()))
    except OSError:
        return ""


def former_cpu_descriptions() -> list[str]:
    """The CPU descriptions that older snapshots hashed: the host's model and all its flags.

    Updates of stable kernels added the flag `ibpb_exit_to_user`. No guest sees it, so both forms
    are returned.
    """
    present = _cpuinfo(*_MODEL_FIELDS, *_FLAG_FIELDS)
    return list(dict.fromkeys([present, present.replace(" ibpb_exit_to_user", "")]))


def _cpuinfo(*fields: str) -> str:
    first_cpu = _CPUINFO.read_text().partition("\n\n")[0]
    return "\n".join(line for line in first_cpu.splitlines() if line.startswith(fields))
