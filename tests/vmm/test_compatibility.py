import os
import shutil
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from sandlot_shared.domain.compatibility import loads, missing_features
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.placement import Worker, place
from sandlot_shared.domain.sandbox.capacity import demand_of
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DESCRIPTION_FILE, Description, LayerCache
from sandlot_worker.microvm.architectures import X86_64, host_architecture
from sandlot_worker.microvm.vmm import cpuid, kvm, qemu
from sandlot_worker.microvm.vmm.firecracker import Firecracker
from sandlot_worker.microvm.vmm.firecracker_binaries import FirecrackerBinaries
from sandlot_worker.microvm.vmm.interface import Rates
from tests.store.samples import STATUS
from tests.unit.domain import model
from tests.vm_fixtures import new_sandbox_id, output_of


def test_saved_memory_outlasts_what_only_a_boot_depends_on(monkeypatch):
    def emulator(rate_khz):
        monkeypatch.setattr(qemu, "host_tsc_khz", lambda: rate_khz)
        monkeypatch.setattr(qemu, "kernel_arguments", lambda *_: f"tsc_early_khz={rate_khz}")
        return qemu.Qemu(host_architecture(), "tcg", Rates())

    before, rebooted, faster = map(emulator, (2_249_990, 2_250_010, 3_000_000))
    assert before.compatibility == rebooted.compatibility
    assert before.boot_fingerprint != rebooted.boot_fingerprint
    assert (before.compatibility != faster.compatibility) == host_architecture().has_tsc


CPUINFO = """processor\t: 0
vendor_id\t: GenuineIntel
model name\t: Intel(R) Xeon(R) Platinum 8375C CPU @ 2.90GHz
flags\t\t: fpu sse2 avx2 {} arat
"""


@pytest.fixture(params=["firecracker", "qemu"])
def vmm_on(request, monkeypatch, tmp_path):
    """The adapter on an x86-64 host with KVM."""

    def make(features="avx2 sse2", more_flags="pku", sku="8375C"):
        text = CPUINFO.format(more_flags).replace("8375C", sku)
        (tmp_path / "cpuinfo").write_text(text)
        monkeypatch.setattr(kvm, "_CPUINFO", tmp_path / "cpuinfo")
        monkeypatch.setattr(kvm, "host_architecture", lambda: X86_64)
        monkeypatch.setattr(cpuid, "supported_features", lambda: set(features.split()))
        if request.param == "qemu":
            monkeypatch.setattr(qemu, "find_program", lambda name: name)
            monkeypatch.setattr(qemu, "run_program", lambda *_: "QEMU emulator version 7.2.0")
            return qemu.Qemu(X86_64, "kvm", Rates())
        monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release="6.1.0", machine="x86_64"))
        binaries = FirecrackerBinaries(tmp_path, tmp_path, tmp_path, "1.16.1")
        return Firecracker(X86_64, binaries, Rates())

    return make


def test_a_flag_that_no_guest_sees_changes_nothing(vmm_on):
    before, after = vmm_on(), vmm_on(more_flags="pku ibpb_exit_to_user another")
    assert loads(before, after) and loads(after, before)


def test_more_features_will_do_and_missing_ones_are_named(vmm_on):
    fewer, more = vmm_on(), vmm_on("avx2 hle rtm sse2")
    assert loads(fewer, more) and not loads(more, fewer)
    assert missing_features(more, fewer) == ["hle", "rtm"]
    assert fewer.boot_fingerprint != more.boot_fingerprint


def test_another_model_of_cpu_will_not_do(vmm_on):
    assert not loads(vmm_on(), vmm_on(sku="8488C"))


# What the first release stored on the host of `vmm_on()`.
ONLY_A_HASH = {
    "firecracker": "firecracker-1.16-x86_64-linux6.1-4b6fabdfb3d6dcf9",
    "qemu": "qemu-7.2-x86_64-kvm-1468f11053b2bbb8",
}


def test_a_snapshot_that_has_only_a_hash_of_the_hosts_flags_still_loads(vmm_on):
    saved = SimpleNamespace(compatibility=ONLY_A_HASH[vmm_on().name], cpu_features="")
    assert loads(saved, vmm_on())
    assert loads(saved, vmm_on(more_flags="pku ibpb_exit_to_user"))
    assert not loads(saved, vmm_on(more_flags="la57"))


def test_placement_accepts_more_features_and_names_missing_ones(monkeypatch):
    monkeypatch.setattr(model, "CAPTURE", replace(model.CAPTURE, cpu_features="avx2 hle rtm"))
    waking = model.Model().running().suspended()
    waking.request("wake")

    def worker(name, **status):
        return Worker(name, replace(STATUS, **status), True, 0, 0)

    lacking = [worker("none"), worker("near", cpu_features="avx2 sse2")]
    failure = place(demand_of(waking.sandbox), lacking).failure
    assert failure.cause == Cause.SNAPSHOT_INCOMPATIBLE and "lacks: hle, rtm;" in failure.message
    more = worker("more", cpu_features="avx2 hle rtm sse2")
    assert place(demand_of(waking.sandbox), [*lacking, more]) == more


async def test_a_worker_names_the_features_that_it_lacks(host, host_settings):
    features = f"{host.platform.cpu_features} from_the_future"
    description = Description(
        id="later", size=Size(), platform=replace(host.platform, cpu_features=features)
    )
    folder = LayerCache(host_settings.data_dir).folder(description.id)
    folder.mkdir()
    try:
        (folder / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))
        with pytest.raises(Failed, match=r"lacks: from_the_future$") as failure:
            await host.restore(new_sandbox_id(), description.id, "", memory=True, new_identity=True)
    finally:
        shutil.rmtree(folder)
    assert failure.value.cause == Cause.SNAPSHOT_INCOMPATIBLE


def test_bits_of_cpuid_get_their_usual_names_or_their_place():
    assert cpuid.feature_names(1, 0, "ecx", 1 << 28 | 1 << 16 | 1) == ["sse3", "1.0.ecx.16", "avx"]
    assert cpuid.feature_names(7, 0, "ebx", 1 << 5 | 1 << 16) == ["avx2", "avx512f"]
    assert cpuid.feature_names(1, 0, "ebx", 0xFF) == []


async def test_a_guest_has_no_feature_that_its_platform_leaves_out(restore):
    machine = await restore()
    seen = set(
        (await output_of(machine.agent, "grep -m1 -E '^(flags|Features)' /proc/cpuinfo")).split()
    )
    common = {"sse2", "ssse3", "popcnt", "aes", "avx", "avx2", "avx512f", "bmi2", "nx", "asimd"}
    listed = set(machine.platform.cpu_features.split())
    if machine.platform.accelerator == "kvm":
        # A guest's kernel may turn off some of what it is given.
        assert set() < seen & common <= listed
    else:
        # An emulated CPU is the same everywhere.
        assert not listed
