"""Whether KVM works. /dev/kvm may open and make a VM that cannot run a kernel, so we boot one."""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from sandlot_shared.processes import boot_id
from sandlot_worker.host.files import write_atomically
from sandlot_worker.vmm.interface import Vmm

# A boot takes about a second where KVM works. One that needs longer gains nothing on emulation.
PROBE_TIMEOUT_S = 6

_CPU_FIELDS = ("vendor_id", "model name", "flags", "CPU implementer", "CPU part", "Features")


class _Trials(msgspec.Struct):
    """They hold until the host restarts."""

    boot_id: str
    # For each VMM that was tried, why it failed. Empty if it booted.
    failures: dict[str, str]


class KvmTrials:
    def __init__(self, cache_dir: Path) -> None:
        self._file = cache_dir / "kvm-probe.json"

    def failure(self, vmm: Vmm) -> str | None:
        """Empty if it passed, and None if it is untried."""
        if not os.path.exists("/dev/kvm"):
            return "there is no /dev/kvm"
        return self._read().failures.get(vmm.boot_fingerprint)

    def record(self, vmm: Vmm, failure: str) -> None:
        trials = self._read()
        trials.failures[vmm.boot_fingerprint] = failure
        write_atomically(self._file, msgspec.json.encode(trials))
        self._file.chmod(0o644)  # `doctor` reads it without root.

    def _read(self) -> _Trials:
        with suppress(OSError, msgspec.DecodeError):
            trials = msgspec.json.decode(self._file.read_bytes(), type=_Trials)
            if trials.boot_id == boot_id():
                return trials
        return _Trials(boot_id(), {})


def host_cpu() -> str:
    """What a guest can tell about the processor."""
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    facts = [line for line in first_cpu.splitlines() if line.startswith(_CPU_FIELDS)]
    return "\n".join(facts)


def host_cpu_name() -> str:
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", host_cpu(), re.MULTILINE))
    return facts.get("model name") or f"{facts.get('CPU implementer')}:{facts.get('CPU part')}"
