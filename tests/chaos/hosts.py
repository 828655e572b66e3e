"""Hosts on one bridge, each a network namespace of our own. Nothing has a route out.

The calling thread, and all that it starts, is on the bridge itself.
"""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.programs import run_program

NETWORK = "198.51.100.0/24"
BRIDGE_ADDRESS = "198.51.100.1"


def _ip(*commands):
    run_program("ip", "-batch", "-", stdin="\n".join(commands))


@contextmanager
def bridged():
    with inside("net"):
        _ip(
            "link set lo up", "link add hub type bridge", f"address add {BRIDGE_ADDRESS}/24 dev hub"
        )
        # Without a fixed MAC address the bridge takes a port's, which changes as hosts come and go.
        _ip("link set hub address 02:00:00:00:00:01 up")
        yield


class Host:
    def __init__(self, name, number):
        self.name, self.address = name, f"198.51.100.{number}"
        with inside("net"):
            self._namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        there = f"/proc/{os.getpid()}/fd/{self._namespace}"
        _ip(f"link add to{number} type veth peer name own netns {there}")
        _ip(f"link set to{number} master hub up")
        with self.entered():
            _ip("link set lo up", f"address add {self.address}/24 dev own", "link set own up")

    def entered(self):
        return inside("net", self._namespace)

    @contextmanager
    def cut_from(self, others):
        """Packets vanish, as on a real broken link: nobody gets a reset."""
        table, addresses = f"cut{os.urandom(4).hex()}", ",".join(each.address for each in others)
        rule = f"type filter hook input priority 0; ip saddr {{ {addresses} }} drop;"
        with self.entered():
            run_program("nft", "-f", "-", stdin=f"table ip {table} {{ chain input {{ {rule} }}; }}")
        try:
            yield
        finally:
            with self.entered():
                run_program("nft", "delete", "table", "ip", table)

    def close(self):
        os.close(self._namespace)


class Daemon:
    """A program of ours on a host."""

    def __init__(self, host, program, log):
        self.host, self.program, self.log = host, program, log
        self.name = f"{program.name}@{host.name}"
        self._child = None

    def start(self):
        with self.host.entered(), self.log.open("ab") as log:
            self._child = self.program.start(log)

    @property
    def pids(self):
        """The process and its children, since PostgreSQL has one for each connection."""
        if self._child is None:
            return []
        pid = self._child.pid
        with suppress(OSError):
            return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        return []

    def kill(self):
        if self._child:
            self._child.send_signal(signal.SIGSTOP)  # So that it has no new child meanwhile.
            send(self.pids, signal.SIGKILL)
            self._child.wait()
            self._child = None

    def revive(self):
        """PostgreSQL refuses to start until the last of its killed children is gone."""
        if self._child and self._child.poll() is not None:
            self.start()

    def stop(self, timeout_s=10):
        if self._child:
            self._child.send_signal(self.program.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout_s)
            self.kill()


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def frozen(pids, may_be_gone=False):
    """Stops the processes for the block. Set `may_be_gone` if another fault may have ended them."""
    assert may_be_gone or all(Path(f"/proc/{pid}").exists() for pid in pids), pids
    send(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send(pids, signal.SIGCONT)
