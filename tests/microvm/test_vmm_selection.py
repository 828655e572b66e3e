import pytest

from sandlot_shared.runtime.settings import HostSettings
from sandlot_worker.microvm.host.programs import HostError
from sandlot_worker.microvm.vmm.selection import choose_vmm


@pytest.fixture
def choose(tmp_path):
    async def run(installed=True, works=("firecracker", "qemu"), in_use=None, **settings):
        for name in ("firecracker", "jailer") if installed else ():
            (tmp_path / name).write_text("#!/bin/sh\necho Program v1.16.1\n")
            (tmp_path / name).chmod(0o755)

        async def trial(vmm):
            return None if vmm.name in works else "the trial failed"

        asked = HostSettings(firecracker_dir=str(tmp_path), **settings)
        return await choose_vmm(asked, trial, in_use)

    return run


@pytest.mark.parametrize(
    ("host", "vmm", "accelerator", "reason"),
    [
        ({}, "firecracker", "kvm", "is installed"),
        ({"installed": False}, "qemu", "kvm", "there is no"),
        ({"works": ["qemu"]}, "qemu", "kvm", "the trial failed"),
        ({"works": []}, "qemu", "tcg", "the trial failed. QEMU emulates the CPU"),
        ({"vmm": "qemu"}, "qemu", "kvm", "asked for"),
        ({"accelerator": "tcg"}, "qemu", "tcg", "SANDLOT_ACCELERATOR"),
        ({"accelerator": "kvm", "works": []}, "firecracker", "kvm", "is installed"),
        ({"allow_emulation": False, "works": ["qemu"]}, "qemu", "kvm", "the trial failed"),
        ({"allow_emulation": False, "accelerator": "tcg"}, "qemu", "tcg", "SANDLOT_ACCELERATOR"),
        ({"allow_emulation": True, "works": []}, "qemu", "tcg", "QEMU emulates the CPU"),
        ({"in_use": "qemu"}, "qemu", "kvm", "already run"),
        ({"in_use": "firecracker", "works": []}, "firecracker", "kvm", "is installed"),
    ],
)
async def test_the_best_vmm_that_works_is_chosen(choose, host, vmm, accelerator, reason):
    choice = await choose(**host)
    assert (choice.vmm.name, choice.vmm.accelerator) == (vmm, accelerator)
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("host", "complaint"),
    [
        ({"installed": False}, "there is no"),
        ({"works": ["qemu"]}, "the trial failed"),
        ({"accelerator": "tcg"}, "SANDLOT_ACCELERATOR"),
        ({"in_use": "qemu"}, "sandlot down"),
    ],
)
async def test_firecracker_that_was_asked_for_is_never_swapped_for_qemu(choose, host, complaint):
    with pytest.raises(HostError, match=complaint):
        await choose(vmm="firecracker", **host)


@pytest.mark.parametrize("host", [{}, {"installed": False}, {"vmm": "qemu"}, {"in_use": "qemu"}])
async def test_a_host_that_others_reach_does_not_fall_back_on_emulation(choose, host):
    with pytest.raises(HostError, match=r"the trial failed.*SANDLOT_ALLOW_EMULATION=true"):
        await choose(allow_emulation=False, works=[], **host)
