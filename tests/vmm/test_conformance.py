"""What the worker relies on in any VMM."""

import asyncio
import os
import time
from contextlib import suppress

import msgspec
import pytest

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import DEVICE_STATE_FILE, MEMORY_FILE
from sandlot_shared.runtime.files import reflink
from sandlot_worker.agent import AgentDisconnected
from sandlot_worker.microvm.host.files import load_sealed
from sandlot_worker.microvm.starter import Starter, starting
from sandlot_worker.microvm.vmm.interface import SavedState, VmmError
from tests.microvm.layer_support import BLOCK, differing_blocks
from tests.vm_fixtures import output_of, run_in


async def test_clones_have_the_saved_memory_and_change_only_their_own(restore):
    first = await restore()
    assert await output_of(first.agent, "cat /dev/shm/note") == "remembered"
    await output_of(first.agent, "echo changed > /dev/shm/note; touch ~/on-disk; sync")

    second = await restore()
    assert await output_of(second.agent, "cat /dev/shm/note; ls ~") == "remembered"


async def test_a_paused_guest_does_nothing_until_it_is_resumed(restore):
    machine = await restore()
    await machine.vm.pause()
    await machine.vm.pause()
    assert machine.vm.paused
    call = asyncio.create_task(output_of(machine.agent, "echo awake"))
    await asyncio.wait([call], timeout=1)
    assert not call.done()

    await machine.vm.resume()
    await machine.vm.resume()
    assert not machine.vm.paused
    assert await call == "awake"


async def test_the_clock_is_right_however_long_a_resume_takes(restore, monkeypatch):
    machine = await restore()
    await machine.pause()
    resume, delay_s = machine.vm.resume, 3

    async def late_resume():
        await asyncio.sleep(delay_s)
        await resume()

    monkeypatch.setattr(machine.vm, "resume", late_resume)
    asked_at = time.time()
    await machine.resume()
    assert float(await output_of(machine.agent, "date +%s.%N")) >= asked_at + delay_s


async def test_the_console_keeps_only_its_end(restore):
    machine = await restore()
    flood = "(echo first; yes flood | head -c 40000; echo last) > /dev/console; sleep 1"
    await output_of(machine.agent, flood, user="root")
    tail = await machine.vm.console_tail()
    assert "last" in tail
    assert "first" not in tail
    assert len(tail) <= 32 * 1024


async def test_each_save_names_all_that_differs_from_its_basis_and_little_more(restore, saved):
    machine = await restore()

    async def save(name, basis):
        folder = saved.with_name(f"{machine.resources.files.id}-{name}")
        folder.mkdir()
        reflink(basis, folder / MEMORY_FILE)
        await machine.set_paused(True)
        changed = await machine.vm.save(folder, basis)
        await machine.set_paused(False)
        claimed = {at for start, length in changed for at in range(start, start + length, BLOCK)}
        assert differing_blocks(folder / MEMORY_FILE, basis) <= claimed
        return folder / MEMORY_FILE, len(claimed) * BLOCK / 2**20

    await output_of(machine.agent, "head -c 24M /dev/urandom > /dev/shm/written")
    first, first_mib = await save("first", saved / MEMORY_FILE)
    # As after a capture that failed: the basis has not moved on.
    _, again_mib = await save("again", saved / MEMORY_FILE)
    _, later_mib = await save("later", first)
    assert later_mib < 12 and 24 <= first_mib < 48 and 24 <= again_mib < 48


@pytest.mark.parametrize(
    ("key", "cause"),
    [("o", Cause.GUEST_SHUTDOWN), ("b", Cause.GUEST_SHUTDOWN), ("c", Cause.GUEST_PANIC)],
    ids=["poweroff", "reboot", "panic"],
)
async def test_a_guest_that_stops_is_told_from_a_vmm_that_dies(restore, key, cause):
    machine = await restore()
    with pytest.raises(AgentDisconnected):
        await run_in(machine.agent, f"echo {key} > /proc/sysrq-trigger; sleep 100", user="root")
    assert (await machine.ended).cause == cause
    assert not os.path.exists(f"/proc/{machine.pid}")


async def test_a_save_that_was_given_up_costs_the_next_one_nothing(restore, saved):
    machine = await restore()
    await output_of(machine.agent, "head -c 8M /dev/urandom > /dev/shm/written")
    digest = await output_of(machine.agent, "md5sum /dev/shm/written")
    for name, patience_s in (("given-up", 0.001), ("whole", None)):
        folder = saved.with_name(f"{machine.resources.files.id}-{name}")
        folder.mkdir()
        reflink(saved / MEMORY_FILE, folder / MEMORY_FILE)
        await machine.set_paused(True)
        with suppress(TimeoutError):
            await asyncio.wait_for(machine.vm.save(folder, saved / MEMORY_FILE), patience_s)
        await machine.set_paused(False)
    with open(load_sealed(folder / MEMORY_FILE, "memory")) as memory:
        woken = await restore(SavedState(folder, memory.fileno()))
    assert await output_of(woken.agent, "md5sum /dev/shm/written") == digest


async def test_calls_to_a_dead_vmm_fail(restore):
    machine = await restore()
    vm = machine.vm
    machine.resources.process.kill()
    with pytest.raises(VmmError):
        await vm.wait_for_guest_stop()
    with pytest.raises(VmmError):
        await vm.pause()


async def test_damaged_device_state_is_refused(restore, saved_state, tmp_path):
    (tmp_path / MEMORY_FILE).symlink_to(saved_state.folder / MEMORY_FILE)
    whole = (saved_state.folder / DEVICE_STATE_FILE).read_bytes()
    (tmp_path / DEVICE_STATE_FILE).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(Failed) as failure:
        await restore(SavedState(tmp_path, saved_state.memory_fd))
    assert failure.value.cause == Cause.START_FAILED


async def test_a_failed_boot_tells_what_the_console_said(starter):
    blank = starter.layout.datastore / f"blank-for-{starter.vmm.name}"
    blank.touch()
    image = msgspec.structs.replace(starter.image, rootfs=blank)
    broken = Starter(starter.layout, starter.vmm, image, starter.cgroups)
    machine = broken.new(Size(), "boot")
    with pytest.raises(Failed, match="Kernel panic") as failure:
        async with starting(machine, 120):
            await broken.boot(machine)
    assert failure.value.cause == Cause.START_FAILED
    assert not os.path.exists(f"/proc/{machine.pid}")
