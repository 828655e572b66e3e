"""A guest's only link is its tap, so all that it sends here stays in its own namespace."""

import socket

import pytest

from sandlot_guest.protocol import AGENT_PORT, ANNOUNCE_PORT, GUEST_ADDRESS, HOST_ADDRESS
from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.programs import run_program
from tests.vm_fixtures import output_of

# An emulated guest takes longer to import `site` and `socket` than to do all the rest.
PROBE = """
import _socket as socket, sys
kind, address, port = sys.argv[1:]
probe = socket.socket(type=getattr(socket, kind))
probe.settimeout(20)
try:
    probe.connect((address, int(port)))
    probe.send(b"x")
    if kind == "SOCK_DGRAM":
        probe.recv(1)
    print("reached")
except TimeoutError:
    print("hung")
except OSError:
    print("refused")
"""


async def probe(machine, address, port, kind="SOCK_STREAM"):
    return await output_of(
        machine.agent, f"python3 -S - {kind} {address} {port}", stdin=PROBE.encode()
    )


def in_namespace_of(machine):
    return inside("net", machine.resources.network.namespace_fd)


async def test_a_listener_in_the_vms_own_namespace_is_out_of_reach(launch):
    machine = await launch()
    with in_namespace_of(machine):
        canary = socket.create_server((HOST_ADDRESS, 0))
        datagrams = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with canary, datagrams:
        port = canary.getsockname()[1]
        datagrams.bind((HOST_ADDRESS, port))
        assert await probe(machine, HOST_ADDRESS, port) == "refused"
        assert await probe(machine, HOST_ADDRESS, port, "SOCK_DGRAM") == "refused"
        assert await probe(machine, HOST_ADDRESS, ANNOUNCE_PORT) == "refused"
        with pytest.raises(BlockingIOError):
            datagrams.recv(1)

        # It is the rules that stop it.
        with in_namespace_of(machine):
            run_program("nft", "delete", "table", "inet", "sandlot")
        assert await probe(machine, HOST_ADDRESS, port) == "reached"


async def test_the_hosts_loopback_and_a_neighbour_are_out_of_reach(launch):
    machine, neighbour = await launch(), await launch()
    serve = 'python3 -c \'import socket,os,time; s=socket.create_server(("",8123)); '
    await output_of(neighbour.agent, serve + "os.fork() or time.sleep(100)' > /dev/null 2>&1")
    assert await probe(neighbour, GUEST_ADDRESS, 8123) == "reached"
    assert await probe(machine, GUEST_ADDRESS, 8123) == "refused"
    assert await probe(machine, HOST_ADDRESS, 8123) == "refused"
    assert await probe(machine, HOST_ADDRESS, AGENT_PORT) == "refused"
    with socket.create_server(("127.0.0.1", 0)) as canary:
        for address in ("127.0.0.1", HOST_ADDRESS):
            assert await probe(machine, address, canary.getsockname()[1]) == "refused"


async def test_other_addresses_fail_at_once(launch):
    machine = await launch()
    with in_namespace_of(machine):
        assert {name for _, name in socket.if_nameindex()} >= {"tap0"}
        with open("/proc/thread-self/net/route") as routes:
            assert [line.split()[0] for line in routes][1:] == ["tap0"]
        # An address beyond the guest's subnet, which exists only in this namespace.
        run_program("ip", "address", "add", "198.51.100.1/32", "dev", "tap0")
        canary = socket.create_server(("198.51.100.1", 80))
    with canary:
        assert await probe(machine, "198.51.100.1", 80) == "refused"
        assert await probe(machine, "198.51.100.1", 53, "SOCK_DGRAM") == "refused"
