"""What a guest has freed or deleted is left out of captures, and goes back to the host."""

import asyncio
import os
from pathlib import Path

import pytest

from sandlot_guest import protocol
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol.layers import Devices
from sandlot_shared.runtime.files import data_chunks
from sandlot_worker.microvm import reclaim
from sandlot_worker.microvm.host.pages import resident_bytes
from sandlot_worker.microvm.layers import trimming
from sandlot_worker.microvm.starter import starting
from tests.microvm.layer_support import BLOCK, Bench
from tests.support import count
from tests.vm_fixtures import eventually, new_sandbox_id, output_of

MIB = 1024**2
DIGESTS = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches; md5sum ~/kept /dev/shm/kept"


@pytest.fixture
async def bench(host, host_settings, monkeypatch):
    # A guest of a busy host must not count as one that does not answer.
    monkeypatch.setattr(trimming, "_ANSWER_TIMEOUT_S", 300)
    monkeypatch.setattr(reclaim, "_ANSWER_TIMEOUT_S", 300)
    made = Bench(host, host_settings)
    yield made
    await made.clear()


def fill(path, letter, mib):
    return f"perl -e 'print q({letter}) x 2**20 for 1..{mib}' > {path}; sync"


def mib_of(letter, bench, layer, name):
    page = letter.encode() * BLOCK
    with (bench.layer_cache.folder(layer) / name).open("rb") as file:
        return sum(data.count(page) for _, data in data_chunks(file.fileno())) * BLOCK / MIB


async def use_and_free(machine):
    """Keeps files of K, and deletes those of D from the disk and those of F from memory."""
    files = ("~/kept", "K", 4), ("~/gone", "D", 24), ("/dev/shm/kept", "K", 4)
    await output_of(machine.agent, "; ".join(fill(*each) for each in files))
    await output_of(machine.agent, fill("/dev/shm/gone", "F", 100))
    return await output_of(machine.agent, f"rm ~/gone /dev/shm/gone; {DIGESTS}")


# The larger guest is booted, and uses memory on both sides of the gap below 4 GiB.
@pytest.mark.parametrize("size", [Size(), Size(memory_mib=3200)], ids=["clone", "large"])
async def test_a_capture_leaves_out_what_was_freed_and_keeps_the_rest(bench, size):
    machine = await bench.launch(size)
    assert machine.source == ("base_snapshot" if size == Size() else "boot")
    digests = await use_and_free(machine)
    parent = machine.resources.lineage.ancestry.parent
    layer = await bench.capture(machine)

    assert mib_of("D", bench, layer, "disk") == 0
    assert mib_of("K", bench, layer, "disk") == 4
    if machine.platform.architecture == "x86_64":
        assert mib_of("F", bench, layer, "memory") < 4
    if size == Size():
        bench.check_changes(layer, parent)
    woken = await bench.wake(machine, layer)
    assert await output_of(woken.agent, DIGESTS) == digests


async def test_a_capture_drops_what_its_parent_held_and_is_free_now(bench):
    machine = await bench.launch()
    await output_of(machine.agent, f"{fill('~/gone', 'D', 16)}; {fill('/dev/shm/gone', 'F', 32)}")
    parent = await bench.capture(machine)
    machine = await bench.wake(machine, parent)
    await output_of(machine.agent, "rm ~/gone /dev/shm/gone; sync")
    layer = await bench.capture(machine)

    bench.check_changes(layer, parent)
    assert (mib_of("D", bench, parent, "disk"), mib_of("D", bench, layer, "disk")) == (16, 0)
    if machine.platform.architecture == "x86_64":
        assert mib_of("F", bench, layer, "memory") < 4 < mib_of("F", bench, parent, "memory")


async def test_what_is_used_again_between_the_answer_and_the_pause_is_kept(bench, monkeypatch):
    machine, digests = await bench.launch(), []
    await use_and_free(machine)
    find_unused = machine.agent.find_unused

    async def answer_and_go_on(*question):
        answer = await find_unused(*question)
        await output_of(machine.agent, fill("~/kept", "N", 32))
        await output_of(machine.agent, fill("/dev/shm/kept", "N", 64))
        digests.append(await output_of(machine.agent, DIGESTS))
        return answer

    monkeypatch.setattr(machine.agent, "find_unused", answer_and_go_on)
    woken = await bench.wake(machine, await bench.capture(machine))
    assert [await output_of(woken.agent, DIGESTS)] == digests


async def test_a_guest_that_allocates_and_frees_throughout_never_sees_a_wrong_byte(bench):
    machine = await bench.launch()
    await machine.agent.report_free_pages(True)
    script = Path(__file__).with_name("churn.py").read_bytes()
    await output_of(machine.agent, "cat > churn.py; touch /dev/shm/rounds", stdin=script)
    await output_of(machine.agent, "python3 churn.py > /dev/shm/verdict 2>&1 &")
    ten_more_rounds = """
        n=$(wc -l < /dev/shm/rounds)
        until [ -s /dev/shm/verdict ] || [ $(wc -l < /dev/shm/rounds) -gt $((n + 10)) ]
        do sleep 0.2; done; cat /dev/shm/verdict"""
    for turn in range(count(4, 60)):
        assert await output_of(machine.agent, ten_more_rounds) == ""
        layer = await bench.capture(machine)
        if turn % 2:
            machine = await bench.wake(machine, layer)
        else:
            await bench.host.rebase(machine, layer)
    verdict = "touch /dev/shm/stop; until [ -s /dev/shm/verdict ]; do sleep 0.2; done; sleep 0.2"
    for each in (machine, await bench.child(layer)):
        assert await output_of(each.agent, f"{verdict}; cat /dev/shm/verdict") == "all is intact"


async def test_a_guest_that_cannot_answer_is_saved_whole(bench, monkeypatch):
    machine = await bench.launch()
    await output_of(machine.agent, f"{fill('~/gone', 'D', 4)}; rm ~/gone; sync")
    with monkeypatch.context() as older_agent:
        older_agent.setattr(protocol, "FIND_UNUSED", 63)
        layers = [await bench.capture(machine)]
    await output_of(machine.agent, "(sleep 0.3; sudo ip link set eth0 down) >/dev/null 2>&1 &")
    with pytest.raises(TimeoutError):
        while True:
            await asyncio.wait_for(output_of(machine.agent, "sleep 0.1"), 1)
    monkeypatch.setattr(trimming, "_ANSWER_TIMEOUT_S", 1)
    # The guest is silent for the first, and paused for the second.
    layers += [await bench.capture(machine, then_resume=False) for _ in range(2)]

    for layer in layers:
        assert sorted(os.listdir(bench.layer_cache.folder(layer))) == [
            *("device-state", "disk", "layer.json", "memory")
        ]
        assert mib_of("D", bench, layer, "disk") == 4


@pytest.mark.parametrize("shares_memory", [True, False])
async def test_a_guest_gives_back_what_it_frees_and_its_sibling_keeps_all(bench, shares_memory):
    parent = await bench.launch()
    await output_of(parent.agent, fill("/dev/shm/kept", "K", 16))
    digest = await output_of(parent.agent, "md5sum /dev/shm/kept")
    layer = await bench.capture(parent)
    # Children that start together share one memory file.
    starts = [bench.child(layer), bench.child(layer)]
    machine, sibling = await asyncio.gather(*starts) if shares_memory else [await s for s in starts]
    before_bytes = resident_bytes(machine.pid)
    await output_of(machine.agent, "rm /dev/shm/kept; perl -e 'vec($x, 300 * 2**20, 8) = 1'")
    peak_bytes = resident_bytes(machine.pid)
    assert peak_bytes > max(before_bytes + 256 * MIB, reclaim._START_BYTES)

    await bench.host.reclaim_memory()
    await eventually(lambda: resident_bytes(machine.pid) < peak_bytes - 0.8 * 300 * MIB)
    assert await output_of(sibling.agent, "md5sum /dev/shm/kept") == digest
    woken = await bench.wake(machine, await bench.capture(machine))
    assert await output_of(woken.agent, "echo fine") == "fine"


async def test_a_vm_without_a_balloon_wakes_and_is_captured_again(bench):
    starter = bench.host._starter
    machine = bench.keep(starter.new(Size(), "boot", devices=Devices()))
    async with starting(machine, 120):
        await starter.boot(machine)
    machine.claim(new_sandbox_id(), "")
    await output_of(machine.agent, "echo remembered > /dev/shm/note")
    for _ in range(2):
        machine = await bench.wake(machine, await bench.capture(machine))
        await bench.host.reclaim_memory()
    assert machine.platform.devices == Devices()
    assert await output_of(machine.agent, "cat /dev/shm/note") == "remembered"
