"""Root in a guest can hurt its own sandbox, and nothing else.

A guest's only link is its tap, so whatever it sends stays in its own network namespace.
"""

import asyncio
import os
import socket
import subprocess
import tracemalloc
import uuid
from pathlib import Path

import pytest

from sandlot_guest import protocol
from sandlot_guest.protocol import AGENT_PORT, GUEST_ADDRESS, HOST_ADDRESS
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.wire import MAX_MOUNTS
from sandlot_worker.agent import AgentClient
from sandlot_worker.microvm.host.namespaces import inside
from tests.vm_fixtures import output_of, run_in

MIB = 1024**2

# Stops the agent, takes its listening socket, and answers in its place.
IMPOSTOR = f"""
import ctypes, itertools, os, socket, time
libc, agent = ctypes.CDLL(None), os.pidfd_open(1)
PIDFD_GETFD, PTRACE_ATTACH = 438, 16
for number in os.listdir("/proc/1/fd"):
    try:
        found = socket.socket(fileno=libc.syscall(PIDFD_GETFD, agent, int(number), 0))
    except (OSError, ValueError):
        continue
    if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        listener = found
    else:
        found.close()
print("ready", flush=True)
time.sleep(1)
libc.ptrace(PTRACE_ATTACH, 1, 0, 0)
listener.setblocking(True)
huge = {protocol.HEADER.pack(2**32 - 1, protocol.VERSION, protocol.DONE)!r}
held = []
for opening in itertools.cycle([b"\\xde\\xad" * 3, huge, None]):
    held.append(listener.accept()[0])
    try:
        if opening:
            held[-1].sendall(opening)
            for _ in range(256):
                held[-1].sendall(os.urandom(4096) * 256)
    except OSError:
        pass
"""


@pytest.fixture
async def neighbour(launch):
    return await launch()


@pytest.fixture
async def culprit(launch, neighbour):
    """Whatever it does, its neighbour stays whole, and it can be paused and destroyed."""
    await output_of(neighbour.agent, "echo whole > note")
    machine = await launch()
    yield machine
    assert await output_of(neighbour.agent, "cat note") == "whole"
    if not machine.ended.done():
        await machine.pause()
    await machine.destroy()
    assert not Path(f"/proc/{machine.pid}").exists()


async def as_root(machine, shell):
    return await run_in(machine.agent, shell, user="root")


async def start_as_root(machine, **what):
    """Returns once it has printed something."""
    start = calls.StartCommand(
        id=uuid.uuid4().hex, fingerprint="", user="root", attach=True, **what
    )
    answers = machine.agent.call(start)
    await anext(answers)
    first = await anext(answers)
    await answers.aclose()
    assert isinstance(first, calls.Output) and first.stream == "stdout", first


def host_tasks(machine):
    members = machine.resources.record.cgroup.members()
    return sum(len(list(Path(f"/proc/{pid}/task").iterdir())) for pid in members)


def host_memory_mib(machine):
    status = Path(f"/proc/{machine.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def allocated_bytes(*paths):
    listing = subprocess.check_output(["du", "-scB1", *paths], text=True)
    return int(listing.splitlines()[-1].split()[0])


async def test_a_canary_file_and_variable_are_out_of_reach(launch, host_settings, monkeypatch):
    secret, planted = uuid.uuid4().hex, uuid.uuid4().hex
    canary = Path(host_settings.data_dir, f"canary-{secret}")
    canary.write_text(secret)
    monkeypatch.setenv("CANARY", secret)
    machine = await launch()
    # The same search finds what is really there.
    await start_as_root(
        machine, shell=f"touch /tmp/{planted}; echo; exec env A={planted} sleep 600"
    )
    seen = await as_root(
        machine,
        f"cat '{canary}' /proc/cmdline /proc/[0-9]*/environ /proc/mounts 2>&-; "
        "dmesg; ls -a / /tmp /var/tmp /mnt /run /dev/shm",
    )
    assert seen.output.count(planted) >= 2 and secret not in seen.output
    sizes = (await as_root(machine, "cat /sys/block/*/size")).output.split()
    assert sizes == [str(machine.size.disk_mib * 2048), *["0"] * MAX_MOUNTS]

    # Nor would a guest that had taken over its VMM find them.
    process = Path(f"/proc/{machine.pid}")
    assert secret.encode() not in (process / "environ").read_bytes()
    assert not (process / "root" / canary.relative_to("/")).exists()


async def test_a_canary_port_and_a_neighbour_are_out_of_reach(culprit, neighbour):
    async def reaches(machine, address, port):
        return (
            await as_root(machine, f"timeout 20 bash -c ': > /dev/tcp/{address}/{port}'")
        ).exit_code == 0

    serve = "import socket,time; s = socket.create_server(('', 8123)); print(); time.sleep(600)"
    await start_as_root(neighbour, argv=["python3", "-uc", serve])
    assert await reaches(neighbour, GUEST_ADDRESS, 8123)
    with inside("net", culprit.resources.network.namespace_fd):
        beside_the_tap = socket.create_server((HOST_ADDRESS, 0))
    with beside_the_tap, socket.create_server(("127.0.0.1", 0)) as on_loopback:
        ports = [8123, *(each.getsockname()[1] for each in (beside_the_tap, on_loopback))]
        for address in (GUEST_ADDRESS, HOST_ADDRESS, "127.0.0.1"):
            for port in ports:
                assert not await reaches(culprit, address, port)
        assert not await reaches(culprit, HOST_ADDRESS, AGENT_PORT)
    # No address leads anywhere else: each guest's namespace holds its tap alone.
    pids = (culprit.pid, neighbour.pid, os.getpid())
    assert len({os.readlink(f"/proc/{pid}/ns/net") for pid in pids}) == 3
    with inside("net", culprit.resources.network.namespace_fd):
        assert {name for _, name in socket.if_nameindex()} - {"lo"} == {"tap0"}


async def test_a_fork_bomb_makes_no_task_on_the_host(culprit, neighbour):
    bomb = """
        f() { [ $1 = 6 ] && echo burning >&3; f $(($1 + 1)) | f $(($1 + 1)) & }
        f 0 3>&1 2>&-; sleep 600
    """
    await start_as_root(culprit, shell=bomb)
    await asyncio.sleep(3)
    assert await output_of(neighbour.agent, "echo answers") == "answers"
    assert host_tasks(culprit) < 100


async def test_a_memory_hog_takes_no_more_than_its_size(culprit, host):
    hog = await as_root(culprit, "tail /dev/zero")
    assert hog.exit_code == 137
    assert culprit.size.memory_mib / 2 < host_memory_mib(culprit) < culprit.size.memory_mib + 300


async def test_a_full_disk_is_the_guests_own(culprit, neighbour):
    filling = "for size in 1G 64M 1M; do while fallocate -l $size /fill$((n++)); do :; done; done"
    full = await as_root(culprit, f"{filling}; head -c 8M /dev/zero > /more")
    assert full.exit_code != 0 and "No space left" in full.output
    past_the_end = f"dd if=/dev/zero of=/dev/vda bs=1M seek={culprit.size.disk_mib} count=1"
    assert (await as_root(culprit, past_the_end)).exit_code != 0
    assert culprit.resources.files.disk.stat().st_size == culprit.size.disk_mib * MIB
    await output_of(neighbour.agent, "head -c 8M /dev/zero > more && sync")


async def test_a_flood_on_the_console_is_kept_nowhere(culprit, host_settings):
    own_files = culprit.resources.files.folder
    disk_before, memory_before = allocated_bytes(own_files), host_memory_mib(culprit)
    await output_of(culprit.agent, "yes flood | head -c 80K > /dev/console", user="root")
    tail = await culprit.vm.console_tail()
    assert "flood" in tail and len(tail) <= 16 * 1024
    assert allocated_bytes(own_files) - disk_before < 16 * 1024
    assert host_memory_mib(culprit) - memory_before < 64


async def test_a_replaced_agent_costs_the_worker_bounded_time_and_memory(culprit):
    await start_as_root(culprit, argv=["python3", "-c", IMPOSTOR])
    client, complaints = AgentClient(culprit.resources.new_socket, answer_timeout_s=5), set()
    tracemalloc.start()
    try:
        # The real agent answers until the impostor has stopped it.
        async with asyncio.timeout(240):
            while len(complaints) < 3:
                try:
                    await asyncio.wait_for(client.prepare(None), 30)
                    await asyncio.sleep(0.5)
                except RequestError as refusal:
                    assert refusal.code == Code.GUEST_ERROR
                    complaints.add(refusal.message)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
        client.disconnect()
