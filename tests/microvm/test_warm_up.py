"""A template's pool clones are warmed up as base's are, whatever the template holds."""

from types import SimpleNamespace

import pytest

from sandlot_guest.protocol import DEFAULTS_FILE
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import calls
from sandlot_worker.microvm import vm_host
from tests.microvm.layer_support import count, start_counter
from tests.vm_fixtures import eventually, output_of

RANDOM = "head -c 16 /dev/urandom | base64"
LOG_HOSTNAMES = """
while sleep 0.02; do
    read name < /proc/sys/kernel/hostname
    [ "$name" = "$last" ] || echo $name >> /dev/shm/names
    last=$name
done >/dev/null 2>&1 &
until [ -s /dev/shm/names ]; do sleep 0.1; done
"""
CHANGED_FILES = "sudo find / /dev/shm -xdev -cnewer /tmp/saved | LC_ALL=C sort"


@pytest.fixture
async def pooled_clone(bench):
    """Gives a layer a pool, and claims a clone from it."""

    async def claim(layer):
        bench.host.set_template_pools({layer: 1}, room=1)
        await eventually(lambda: bench.host.pooled_layers() == [layer])
        clone = await bench.child(layer)
        bench.host.set_template_pools({}, room=0)
        assert (clone.source, bench.host.pooled_layers()) == ("warm_pool", [])
        return clone

    yield claim
    bench.host.set_template_pools({}, room=0)


def write_defaults(user="", variable="A=b"):
    path = DEFAULTS_FILE.decode()
    return rf"mkdir -p $(dirname {path}); printf '1\n{user}\0\0\0{variable}' > {path}"


async def exit_codes(machine):
    """Of all the commands that its agent remembers, by id."""
    _, *commands, _ = [answer async for answer in machine.agent.call(calls.ListCommands())]
    return {each.id: each.end.exit_code for each in commands}


async def test_a_clone_has_run_commands_and_has_its_own_randomness(bench, pooled_clone):
    template = await bench.launch()
    inherited = await exit_codes(template)
    layer = await bench.capture(template)
    clones = [await pooled_clone(layer), await pooled_clone(layer)]
    for clone in clones:
        ran = await exit_codes(clone)
        assert {ran[each] for each in ran.keys() - inherited.keys()} == {0}
    assert len({await output_of(each.agent, RANDOM) for each in clones}) == 2


async def test_a_templates_files_and_processes_show_no_trace_of_it(bench, pooled_clone):
    template = await bench.launch()
    await start_counter(template)
    await output_of(template.agent, LOG_HOSTNAMES)
    await output_of(template.agent, "echo 'echo ran >> /dev/shm/hooked' > /tmp/hook")
    defaults = write_defaults(variable="BASH_ENV=/tmp/hook")
    await output_of(template.agent, defaults, user="root")
    await output_of(template.agent, "touch /tmp/saved; rm /dev/shm/hooked")
    clone = await pooled_clone(await bench.capture(template))

    # The hook runs once, for this very command.
    assert await output_of(clone.agent, "cat /dev/shm/hooked") == "ran"
    await output_of(clone.agent, "until grep -q $HOSTNAME /dev/shm/names; do sleep 0.1; done")
    names = await output_of(clone.agent, "cat /dev/shm/names")
    assert names.split() == [template.sandbox_id, clone.sandbox_id]
    assert (await output_of(clone.agent, CHANGED_FILES)).split() == [
        *("/dev/shm", "/dev/shm/hooked", "/dev/shm/names"),
        *("/etc/hostname", "/etc/hosts", "/etc/machine-id"),
    ]
    assert await count(clone) == 1


@pytest.mark.parametrize(
    "damage",
    ["rm /bin/sh /bin/bash /bin/true /usr/bin/python3*", write_defaults(user="nobody-here")],
    ids=["no shell and no true", "a default user that does not exist"],
)
async def test_a_template_that_cannot_run_the_commands_still_gets_a_pool(
    bench, pooled_clone, damage
):
    template = await bench.launch()
    await output_of(template.agent, damage, user="root")
    clone = await pooled_clone(await bench.capture(template))
    start = calls.StartCommand("first", "", argv=["hostname"], user="root", attach=True)
    _, output, end = [answer async for answer in clone.agent.call(start)]
    assert (output.data, end.exit_code) == (f"{clone.sandbox_id}\n".encode(), 0)


async def test_a_built_in_template_gets_a_pool_while_it_is_in_demand(bench, monkeypatch):
    host, size, clock = bench.host, Size(memory_mib=288), SimpleNamespace(now=0)
    monkeypatch.setattr(vm_host, "time", SimpleNamespace(monotonic=lambda: clock.now))
    await host.prepare_base(size)
    try:
        for clock.now in (0, 10, 20):
            host.set_template_pools({}, room=1)
            assert (await bench.launch(size)).source == "base_snapshot"
        host.set_template_pools({}, room=1)
        await eventually(lambda: len(host._built_in_pools))
        clone = await bench.launch(size)
        assert (clone.source, clone.size) == ("warm_pool", size)
        assert await output_of(clone.agent, "hostname") == clone.sandbox_id
        await eventually(lambda: len(host._built_in_pools))
    finally:
        clock.now = 1000
        host.set_template_pools({}, room=1)
    assert not len(host._built_in_pools)
