from sandlot_worker.architectures import host_architecture
from sandlot_worker.vmm import qemu
from sandlot_worker.vmm.interface import Rates


def test_saved_memory_outlasts_what_only_a_boot_depends_on(monkeypatch):
    def emulator(rate_khz):
        monkeypatch.setattr(qemu, "host_tsc_khz", lambda: rate_khz)
        monkeypatch.setattr(qemu, "kernel_arguments", lambda *_: f"tsc_early_khz={rate_khz}")
        return qemu.Qemu(host_architecture(), "tcg", Rates())

    before, rebooted, faster = map(emulator, (2_249_990, 2_250_010, 3_000_000))
    assert before.compatibility == rebooted.compatibility
    assert before.boot_fingerprint != rebooted.boot_fingerprint
    assert (before.compatibility != faster.compatibility) == host_architecture().has_tsc
