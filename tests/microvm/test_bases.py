import os

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_worker.microvm.layers import bases
from sandlot_worker.microvm.layers.bases import BaseSnapshot, Manifest
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.vm_host import VmHost
from tests.vm_fixtures import temporary_host_settings


async def test_a_base_goes_when_surplus_or_damaged_but_not_from_under_a_machine(monkeypatch):
    used, unused = Size(memory_mib=128), Size(memory_mib=192)
    with temporary_host_settings() as settings:
        host = await VmHost.open(settings)
        try:
            await host.prepare_base(used)
            await host.prepare_base(unused)
            await host.launch("resting", used)
            await host.close()

            monkeypatch.setattr(bases, "MAX_BASES", 1)
            host = await VmHost.open(settings)
            (resting,) = await host.adopt()
            assert (host.has_base(used), host.has_base(unused)) == (True, False)
            (folder,) = Layout(settings).bases.iterdir()

            await resting.destroy()
            os.truncate(folder / "device-state", 100)
            monkeypatch.setattr(bases, "_FAILURES_OF_A_DAMAGED_BASE", 1)
            assert (await host.launch("booted", used)).source == "boot"
            assert not host.has_base(used)
            await host.prepare_base(used)
            assert not folder.exists()
            assert (await host.launch("restored", used)).source == "base_snapshot"
        finally:
            await host.close()


def test_failures_side_by_side_count_once(tmp_path):
    base = BaseSnapshot(tmp_path, Manifest(image_digest="", boot_fingerprint="", size=Size()))
    for wave in (1, 2):
        with (
            pytest.raises(OSError, match="no room"),
            base.counting_failures(OSError),
            base.counting_failures(OSError),
        ):
            raise OSError("no room")
        assert base.failures_in_a_row == wave
