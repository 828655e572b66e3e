"""Drives bare the adapter that the SANDLOT_* variables choose. `make test-kvm` takes each."""

import os

import pytest
from msgspec.structs import replace

from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import MEMORY_FILE
from sandlot_shared.runtime.files import reflink
from sandlot_worker.microvm.guest_image import ensure_guest_image
from sandlot_worker.microvm.host.cgroups import parent_cgroup
from sandlot_worker.microvm.host.files import load_sealed
from sandlot_worker.microvm.layers.lineage import Ancestry, Inheritance
from sandlot_worker.microvm.layout import Layout
from sandlot_worker.microvm.setup import import_image
from sandlot_worker.microvm.starter import Starter, starting
from sandlot_worker.microvm.vmm.interface import SavedState
from sandlot_worker.microvm.vmm.selection import choose_vmm
from tests.vm_fixtures import output_of


@pytest.fixture(scope="session")
def starter_with(host, host_settings):
    layout = Layout(host_settings)
    image = import_image(layout, ensure_guest_image(host_settings))
    same = replace(host_settings, vmm=host.vmm_name, accelerator=host.accelerator)

    async def make(**settings):
        choice = await choose_vmm(replace(same, **settings), probe=None)
        return Starter(layout, choice.vmm, image, parent_cgroup())

    return make


@pytest.fixture(scope="session")
async def starter(starter_with):
    return await starter_with()


@pytest.fixture(scope="session")
async def saved(starter):
    """The folder of a saved VM that had written to its memory, with its disk."""
    machine = starter.new(Size(), "boot")
    folder = starter.layout.datastore / f"saved-by-{starter.vmm.name}"
    folder.mkdir()
    async with starting(machine, 120):
        await starter.boot(machine)
        await output_of(machine.agent, "echo remembered > /dev/shm/note")
        await machine.vm.pause()
        await machine.vm.save(folder, None)
        reflink(machine.resources.files.disk, folder / "disk")
    await machine.destroy()
    return folder


@pytest.fixture(scope="session")
def saved_state(saved):
    state = SavedState(saved, load_sealed(saved / MEMORY_FILE, "base-memory"))
    yield state
    os.close(state.memory_fd)


@pytest.fixture
async def restore(starter, saved_state):
    machines = []

    async def restore_one(state=saved_state, starter=starter, disk=saved_state.folder / "disk"):
        machine = starter.new(Size(), "base_snapshot")
        machines.append(machine)
        async with starting(machine, 60):
            await starter.restore(machine, state, disk, Inheritance(Ancestry(), []))
        return machine

    yield restore_one
    for machine in machines:
        await machine.destroy()
