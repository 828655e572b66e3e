import asyncio
import errno
import os

import pytest

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.microvm.layers import capture
from tests.guest.support import Guest
from tests.microvm.layer_support import IDENTITY, count, start_counter
from tests.vm_fixtures import output_of

MIB = 1024 * 1024


async def test_memory_open_files_and_unsynced_writes_last_through_generations(bench):
    machine = await bench.launch()
    identity = await output_of(machine.agent, IDENTITY)
    await start_counter(machine)
    parent = None
    for generation in range(1, 5):
        assert await count(machine) == generation
        layer = await bench.capture(machine, then_resume=False)
        assert machine.paused
        if parent:
            bench.check_changes(layer, parent)
        machine = await bench.wake(machine, layer)
        # The machine must not need the layer cache, neither to run nor to be captured again.
        await bench.host.evict_layers([parent or "", *([layer] if generation == 4 else [])])
        parent = layer
    (kept,) = map(bench.layer_cache.describe, os.listdir(bench.layer_cache.root))
    assert kept.public and kept.size is None, "the host's own root disk stays for later fetches"
    machine = await bench.wake(machine, await bench.capture(machine))
    assert (machine.source, machine.instance) == ("snapshot", "woken")
    assert await count(machine) == 5
    assert await output_of(machine.agent, "cat ~/counts") == "1 2 3 4 5"
    assert await output_of(machine.agent, IDENTITY) == identity


async def test_changes_cover_every_difference_and_shrink_after_a_rebase(bench):
    machine, host = await bench.launch(), bench.host
    fill = "head -c 8M /dev/urandom | tee /dev/shm/kept ~/kept > ~/trimmed; sync"
    await output_of(machine.agent, fill)
    first = await bench.capture(machine)
    base = bench.layer_cache.describe(bench.layer_cache.describe(first).parent)
    assert bench.layer_cache.describe(first).parent_is_public and base.public
    assert {base.id, base.parent} <= set(host.public_layers())
    assert host.layers() == [first]
    bench.check_changes(base.id, base.parent, ["disk"])
    changed = bench.check_changes(first, base.id)
    assert 16 * MIB <= changed["disk"] < 24 * MIB <= changed["memory"] < 48 * MIB

    await host.rebase(machine, first)
    second = await bench.capture(machine)
    assert max(bench.check_changes(second, first).values()) < 8 * MIB

    await host.rebase(machine, second)
    await host.rebase(machine, first)
    await output_of(machine.agent, "rm ~/trimmed; sync; sudo fstrim /")
    third = await bench.capture(machine)
    assert bench.check_changes(third, second)["disk"] >= 8 * MIB

    await host.evict_layers([third])
    await host.rebase(machine, third)
    orphan = await bench.capture(machine)
    bench.check_changes(orphan, None, [])
    machine = await bench.wake(machine, orphan)
    await output_of(machine.agent, "sudo sysctl vm.drop_caches=3; cmp /dev/shm/kept ~/kept")


async def test_a_layer_that_is_there_is_kept(bench):
    machine = await bench.launch()
    layer = await bench.capture(machine, then_resume=False)
    await machine.resume()
    await output_of(machine.agent, "touch ~/later")
    await machine.pause()
    await bench.host.capture(machine, layer, then_resume=True)
    assert not machine.paused
    assert await output_of((await bench.child(layer)).agent, "ls ~") == ""


async def test_captures_during_heavy_output_lose_no_byte_and_hold_nothing_back(bench):
    machine = await bench.launch()
    script = "seq 1000000000 & until [ -e /dev/shm/stop ]; do sleep 0.2; done; kill $!"
    command_id, answers = await Guest(machine.agent).start_until_output(script)
    received = []

    async def read():
        async for answer in answers:
            received.append(answer)

    reading = asyncio.create_task(read())
    layers = [await bench.capture(machine) for _ in range(5)]
    await output_of(machine.agent, "touch /dev/shm/stop")
    await reading
    lines = b"".join(output.data for output in received[:-1]).split()[1:-1]
    assert list(map(int, lines)) == list(range(int(lines[0]), int(lines[-1]) + 1))

    child = Guest((await bench.child(layers[-1])).agent)
    # The parent's reader is gone from the child, and so `seq` runs on past every buffer.
    assert await child.sh("ss -Htn state established | wc -l") == "1"
    written = "$(awk '/^wchar/ {print $2}' /proc/$(pgrep -x seq)/io)"
    await child.until(f"[ {written} -gt {int(await child.sh(f'echo {written}')) + 2 * MIB} ]")
    await child.sh("touch /dev/shm/stop")
    assert (await child.run(script, id=command_id)).last.exit_code == 0


@pytest.mark.parametrize("step", ["reflink", "publish_folder"])
async def test_a_capture_that_fails_midway_leaves_nothing_and_resumes(bench, monkeypatch, step):
    machine = await bench.launch()
    real = getattr(capture, step)

    def failing(source, target):
        real(source, target)
        if target.name in ("disk", "doomed"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(capture, step, failing)
    with pytest.raises(Failed) as failure:
        await bench.host.capture(machine, "doomed", then_resume=True)
    assert failure.value.cause == Cause.HOST_DISK_FULL
    assert bench.host.layers() == os.listdir(bench.layer_cache.drafts) == []
    assert await output_of(machine.agent, "echo alive") == "alive"
