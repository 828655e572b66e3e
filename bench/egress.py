"""The gateway beside a direct connection.

The client runs on the host, since an emulated guest's slowness would hide the gateway's cost.
"""

import socket
import ssl
import time
from pathlib import Path

from bench.processes import cpu_s, status_mib
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.programs import run_program
from tests.egress.internet import SHARED, Internet, behind_the_gateway

_SITE = "allowed.test"
_POLICY = {"allow": [_SITE, "*.wild.test"], "deny": ["bad.wild.test"]}
_DOWNLOAD_MIB = 512
_DOWNLOADS = 10
_VERSIONS = ("1.1", "2")
# The turns are many and short, since a shared host's speed can halve from one second to the next.
_FLOOD_TURNS = 12
_FLOOD = f"""
import socket, time
until, sender = time.monotonic() + 120, socket.socket(type=socket.SOCK_DGRAM)
query = bytes.fromhex("000101000001000000000000") + b"\\x09forbidden\\x04test\\0\\0\\1\\0\\1"
print("begun", flush=True)
while time.monotonic() < until:
    sender.sendto(query, ("{HOST_ADDRESS}", 53))
    with socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        connection.connect_ex(("{SHARED}", 443))
"""
_SPIN = """
import time
until = time.monotonic() + 120
print("begun", flush=True)
while time.monotonic() < until:
    pass
"""


def measure(samples: Samples, stack: Stack, internet: Internet, rounds: int) -> None:
    with Sandbox.create(client=stack.client, network=_POLICY) as box:
        _beside_direct(samples, stack, internet, box, rounds)
        _beside_a_flood(samples, stack, box)


def _beside_direct(
    samples: Samples, stack: Stack, internet: Internet, box: Sandbox, rounds: int
) -> None:
    roots = internet.folder / "roots.pem"
    gateway_root = box.files.read_text("/usr/local/share/ca-certificates/sandlot.crt")
    roots.write_text(internet.root_certificate + gateway_root)
    tls = ssl.create_default_context(cafile=roots)
    gateway_pid = _gateway_pid(stack)
    with (
        behind_the_gateway(stack.vmm_pid(box.id)) as guest,
        open("/proc/thread-self/ns/net") as own,
    ):
        routes = {"direct": own.fileno(), "gateway": guest}
        stack.wait_for_pool()
        for _ in range(3 * rounds):
            for route, namespace in routes.items():
                with (
                    inside("net", namespace),
                    samples.timing(f"{route}: connect + request") as lap,
                    _connect(tls) as connection,
                ):
                    _request(connection)
                    lap()
                    with samples.timing(f"{route}: next request") as lap:
                        _request(connection)
                        lap()
        before_mib = status_mib(gateway_pid, "VmRSS")
        for version in _VERSIONS * _DOWNLOADS:
            before_s = cpu_s([gateway_pid])[gateway_pid]
            for route, namespace in routes.items():
                with inside("net", namespace), samples.timing(_download(route, version)) as lap:
                    used = run_program(
                        *("curl", "-qfsS", "--noproxy", "*", "--cacert", roots, "-o", "/dev/null"),
                        *("--resolve", f"{_SITE}:443:{SHARED}", f"--http{version}"),
                        *("-w", "%{http_version}", f"https://{_SITE}/big/{_DOWNLOAD_MIB}"),
                    )
                    assert used == version, used
                    lap()
            used_s = cpu_s([gateway_pid])[gateway_pid] - before_s
            samples.add(_cost(version), used_s * 1000 * 1024 / _DOWNLOAD_MIB)
    for version in _VERSIONS:
        direct, gateway = (samples.percentile(_download(route, version)) for route in routes)
        label = f"download rate in HTTP/{version}: gateway / direct"
        samples.judge(label, direct / gateway, at_least=0.3)
    samples.compare(_cost("2"), _cost("1.1"), at_most=2.5)
    grown_mib = status_mib(gateway_pid, "VmHWM") - before_mib
    samples.judge("gateway's growth during the downloads, MiB", grown_mib, at_most=32)


def _download(route: str, version: str) -> str:
    return f"{route}: download {_DOWNLOAD_MIB} MiB in HTTP/{version}"


def _cost(version: str) -> str:
    return f"gateway's CPU for a GiB in HTTP/{version}"


def _beside_a_flood(samples: Samples, stack: Stack, box: Sandbox) -> None:
    """The baseline's neighbour spins, so that both runs have as many cores to spare."""
    for _ in range(_FLOOD_TURNS):
        for name, program in (("spinning", _SPIN), ("flooding", _FLOOD)):
            with Sandbox.create(client=stack.client, network=_POLICY) as neighbour:
                stack.wait_for_pool()
                with neighbour.stream(["python3", "-c", program]) as output:
                    assert next(iter(output)).text.startswith("begun")
                time.sleep(1)
                for _ in range(10):
                    with samples.timing(f"true, beside a {name} guest") as lap:
                        box.run("true", check=True)
                        lap()
    samples.compare("true, beside a flooding guest", "true, beside a spinning guest", at_most=1.2)


def _connect(tls: ssl.SSLContext) -> ssl.SSLSocket:
    connection = socket.create_connection((SHARED, 443), timeout=60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(connection, server_hostname=_SITE)


def _request(connection: ssl.SSLSocket) -> None:
    connection.sendall(f"HEAD / HTTP/1.1\r\nHost: {_SITE}\r\n\r\n".encode())
    answer = connection.recv(4096)
    assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\n"), answer


def _gateway_pid(stack: Stack) -> int:
    worker = stack.pid("worker")
    children = Path(f"/proc/{worker}/task/{worker}/children").read_text().split()
    (pid,) = (p for p in children if b"gateway" in Path(f"/proc/{p}/cmdline").read_bytes())
    return int(pid)
