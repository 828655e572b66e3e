import asyncio
import os
import time
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import calls
from sandlot_worker.microvm.restorer import LayerMissing
from tests.guest.support import Guest
from tests.microvm.footprint import footprint
from tests.microvm.layer_support import IDENTITY, count, start_counter
from tests.vm_fixtures import output_of

RANDOM = "head -c 16 /dev/urandom | base64"


def memory_inode(machine):
    maps = Path(f"/proc/{machine.pid}/maps").read_text().splitlines()
    (line,) = [line for line in maps if "layer-memory" in line]
    return line.split()[4]


async def test_children_share_memory_but_neither_writes_nor_randomness_nor_identity(bench):
    parent = await bench.launch()
    await start_counter(parent)
    layer = await bench.capture(parent)
    children = await asyncio.gather(*(bench.child(layer) for _ in range(3)))
    assert len(set(map(memory_inode, children[1:]))) == 1
    facts = []
    for machine in (parent, *children):
        assert await count(machine) == 1
        assert await output_of(machine.agent, "cat ~/counts; sync") == "1"
        facts += (await output_of(machine.agent, f"{IDENTITY}; {RANDOM}")).split()
        assert facts[-3] == machine.sandbox_id
    assert len(set(facts)) == 12
    bench.check_changes(await bench.capture(children[-1]), layer)


async def test_a_wake_reseeds_and_sets_the_clock_and_a_timeout_skips_the_suspension(bench):
    machine = await bench.launch()
    script = "until [ -e /dev/shm/go ]; do sleep 0.1; done; echo after"
    guest = Guest(machine.agent)
    uptime = "cut -d' ' -f1 /proc/uptime"
    command_id = await guest.start(f"echo before; {script}", timeout_s=3600, keep_awake=True)
    began, uptime_before = time.monotonic(), float(await guest.sh(uptime))
    layer = await bench.capture(machine, then_resume=False)
    await asyncio.sleep(2)
    draws = set()
    for _ in range(2):
        now = time.time()
        machine = await bench.wake(machine, layer)
        guest = Guest(machine.agent)
        draws.add(await guest.sh(RANDOM))
        assert now <= float(await guest.sh("date +%s.%N"))
        # Timeouts run on this clock. However slow the host, it has missed the sleep above.
        counted_s = float(await guest.sh(uptime)) - uptime_before
        assert 0 <= counted_s <= time.monotonic() - began - 1.9
    assert len(draws) == 2

    rest = asyncio.create_task(machine.agent.until_none_keeps_awake())
    await guest.sh("true")
    assert not rest.done()
    await guest.sh("touch /dev/shm/go")
    await rest
    result = await guest.ask(calls.AttachCommand(command_id, stdout_offset=3, follow=True))
    assert (result.stdout, result.last) == (b"ore\nafter\n", calls.Exit("exited", 0))


async def test_a_layer_that_cannot_load_is_refused_and_its_disk_still_boots(bench, host_settings):
    machine = await bench.launch()
    identity = await output_of(machine.agent, IDENTITY)
    await output_of(machine.agent, "echo kept > ~/note; touch /dev/shm/lost; sync ~/note")
    layer = await bench.capture(machine, then_resume=False)
    await machine.destroy()
    folder, before = bench.layer_cache.folder(layer), footprint(host_settings)

    with pytest.raises(LayerMissing):
        await bench.child("unknown")
    for delay_s in (0, 0.01, 0.05):
        restore = asyncio.create_task(bench.child(layer))
        await asyncio.sleep(delay_s)
        restore.cancel()
        await asyncio.wait([restore])
        if not restore.cancelled():
            await restore.result().destroy()
    os.truncate(folder / "device-state", 100)
    with pytest.raises(Failed) as failure:
        await bench.child(layer)
    assert failure.value.cause == Cause.START_FAILED
    (folder / "memory").unlink()
    with pytest.raises(LayerMissing):
        await bench.child(layer)
    foreign = replace(bench.host.platform, compatibility="another")
    description = replace(bench.layer_cache.describe(layer), platform=foreign)
    (folder / "layer.json").write_bytes(msgspec.json.encode(description))
    with pytest.raises(Failed) as failure:
        await bench.child(layer)
    assert failure.value.cause == Cause.SNAPSHOT_INCOMPATIBLE
    assert footprint(host_settings) == before

    booted = await bench.wake(machine, layer, memory=False)
    assert booted.source == "boot"
    assert await output_of(booted.agent, "cat ~/note; ls /dev/shm") == "kept"
    assert await output_of(booted.agent, IDENTITY) == identity
    bench.check_changes(await bench.capture(booted), layer, ["disk"])


async def test_what_a_woken_guest_sends_at_once_waits_for_the_gateway(bench):
    machine = await bench.launch()
    machine = await bench.wake(machine, await bench.capture(machine))
    await output_of(machine.agent, f"echo early > /dev/tcp/{HOST_ADDRESS}/53")
    tcp, dns_tcp, dns_udp = machine.resources.network.listen_for_egress()
    with tcp, dns_udp, dns_tcp, dns_tcp.accept()[0] as connection:
        assert connection.recv(10) == b"early\n"
