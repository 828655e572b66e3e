"""A VM's network namespace, with its tap device and firewall, and the uid derived from it.

The namespace has no name. It exists only while the VMM or the worker refers to it, so a crash
cannot leak it, its tap or its rules.
"""

import errno
import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from sandlot_guest.protocol import (
    AGENT_PORT,
    ANNOUNCE_PORT,
    GUEST_ADDRESS,
    GUEST_MAC,
    HOST_ADDRESS,
    HOST_MAC,
    PREFIX_LENGTH,
)
from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.programs import run_program

TAP_NAME = "tap0"

# Above the ranges of users, subordinate ids and systemd's containers, and below 2**31.
_FIRST_UID = 0x7000_0000
_UID_MASK = 0x07FF_FFFF

GATEWAY_PORT = 772
_DNS_PORT = 53

# These rules are the same for every policy: they redirect traffic to the gateway, which enforces
# it. If no gateway listens, nothing passes. They reject rather than drop, so that the guest's
# programs fail at once.
_RULES = f"""
table inet sandlot {{
    chain from_guest {{
        type filter hook prerouting priority raw; policy drop;
        iifname != "{TAP_NAME}" accept
        meta nfproto != ipv4 drop
        ip saddr != {GUEST_ADDRESS} drop
        ip daddr {HOST_ADDRESS} tcp sport {AGENT_PORT} tcp flags & (syn | ack) != syn notrack accept
        ip daddr {HOST_ADDRESS} tcp dport {ANNOUNCE_PORT} notrack accept
        udp dport {_DNS_PORT} limit rate 200/second burst 400 packets accept
        udp dport {_DNS_PORT} drop
        ip daddr {HOST_ADDRESS} tcp dport != {_DNS_PORT} reject with tcp reset
        tcp flags & (syn | ack) == syn limit rate over 200/second burst 400 packets \
            reject with tcp reset
        meta l4proto tcp accept
        reject with icmpx admin-prohibited
    }}
    chain to_guest {{
        type filter hook output priority raw;
        tcp dport {AGENT_PORT} notrack
        tcp sport {ANNOUNCE_PORT} notrack
    }}
    chain from_before_a_restore {{
        type filter hook prerouting priority mangle;
        ct state invalid meta l4proto tcp reject with tcp reset
    }}
    chain to_gateway {{
        type nat hook prerouting priority dstnat;
        meta l4proto {{ tcp, udp }} th dport {_DNS_PORT} redirect
        meta l4proto tcp redirect to :{GATEWAY_PORT}
    }}
    chain nothing_is_forwarded {{
        type filter hook forward priority filter; policy drop;
    }}
}}
"""
_SYSCTLS = {
    "ipv4/ip_forward": 0,
    "ipv4/icmp_ratemask": 0,
    "ipv6/conf/default/disable_ipv6": 1,
}
# Only a SYN, whose rate is limited, creates a conntrack entry. A late packet does not cause a
# reset.
_CONNTRACK_SYSCTLS = {
    "netfilter/nf_conntrack_tcp_loose": 0,
    "netfilter/nf_conntrack_tcp_be_liberal": 1,
}

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
_SIOCSIFHWADDR, _SIOCSARP = 0x8924, 0x8955
_IFF_UP = 0x1
_ARPHRD_ETHER = 1
_ARP_PERMANENT = 0x02 | 0x04  # ATF_COM, ATF_PERM


def uid_of(namespace_fd: int) -> int:
    """The uid for a jailed process in this network namespace.

    The kernel gives live namespaces unique numbers, across workers and containers, and the process
    keeps its namespace alive. So this uid needs no allocator, and is free again once it is gone.
    """
    return _FIRST_UID + (os.fstat(namespace_fd).st_ino & _UID_MASK)


class Network:
    def __init__(self, namespace_fd: int) -> None:
        self._fd: int | None = namespace_fd
        self._early_listeners: list[socket.socket] = []
        self.uid = uid_of(namespace_fd)

    @classmethod
    def create(cls) -> Self:
        """Creates and configures a new namespace. Blocking."""
        with inside("net"):
            network = cls(os.open("/proc/thread-self/ns/net", os.O_RDONLY))
            try:
                _configure(network.uid)
            except BaseException:
                network.close()
                raise
        return network

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @property
    def namespace_fd(self) -> int:
        if self._fd is None:
            raise OSError(errno.ENETDOWN, "the VM's network is gone")
        return self._fd

    def new_socket(self) -> socket.socket:
        """An unconnected, non-blocking TCP socket in the namespace."""
        with inside("net", self.namespace_fd):
            return socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def queue_egress(self) -> None:
        """Opens the listeners early, so the guest's traffic waits for the gateway and is not
        refused.
        """
        self._early_listeners = self.listen_for_egress()

    def listen_for_egress(self) -> list[socket.socket]:
        """Returns the listening sockets for the guest's TCP, DNS over TCP and DNS over UDP."""
        early, self._early_listeners = self._early_listeners, []
        if early:
            return early
        with inside("net", self.namespace_fd), ExitStack() as made:
            sockets = [
                made.enter_context(socket.create_server((HOST_ADDRESS, port), backlog=512))
                for port in (GATEWAY_PORT, _DNS_PORT)
            ]
            sockets.append(made.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)))
            sockets[-1].bind((HOST_ADDRESS, _DNS_PORT))
            made.pop_all()
        return sockets

    def open_tap(self) -> int:
        with inside("net", self.namespace_fd):
            return _open_tap()

    def limit_rate(self, mib_per_s: float) -> None:
        """Drops packets over the rate, for a VMM that has no rate limiter. Blocking."""
        drop = f'"{TAP_NAME}" limit rate over {int(mib_per_s * 1024)} kbytes/second drop'
        rules = f"""
        table inet sandlot_rate {{
            chain from_guest {{ type filter hook input priority raw; iifname {drop}; }}
            chain to_guest {{ type filter hook output priority raw; oifname {drop}; }}
        }}
        """
        with inside("net", self.namespace_fd):
            run_program("nft", "-f", "-", stdin=rules)

    def close(self) -> None:
        while self._early_listeners:
            self._early_listeners.pop().close()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def _configure(uid: int) -> None:
    _set(_SYSCTLS)
    tap = _open_tap()
    try:
        fcntl.ioctl(tap, _TUNSETOWNER, uid)
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
    finally:
        os.close(tap)
    netmask = str(ipaddress.IPv4Network((0, PREFIX_LENGTH)).netmask)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFHWADDR, _tap_request(_hardware_address(HOST_MAC)))
        fcntl.ioctl(control, _SIOCSIFADDR, _tap_request(_inet_address(HOST_ADDRESS)))
        fcntl.ioctl(control, _SIOCSIFNETMASK, _tap_request(_inet_address(netmask)))
        fcntl.ioctl(control, _SIOCSIFFLAGS, _tap_request(struct.pack("H", _IFF_UP)))
        # Add a static ARP entry. A paused guest answers no ARP request, and a failed one would
        # delay its next call.
        guest = (_inet_address(GUEST_ADDRESS), _hardware_address(GUEST_MAC))
        neighbour = struct.pack("16s16si16x16s", *guest, _ARP_PERMANENT, TAP_NAME.encode())
        fcntl.ioctl(control, _SIOCSARP, neighbour)
    run_program("nft", "-f", "-", stdin=_RULES)
    _set(_CONNTRACK_SYSCTLS)


def _set(sysctls: dict[str, int]) -> None:
    for name, value in sysctls.items():
        if (path := Path("/proc/sys/net", name)).exists():
            path.write_text(str(value))


def _open_tap() -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, _tap_request(struct.pack("H", _TAP_FLAGS)))
    except OSError:
        os.close(fd)
        raise
    return fd


def _tap_request(value: bytes) -> bytes:
    return struct.pack("16s24s", TAP_NAME.encode(), value)


def _inet_address(address: str) -> bytes:
    return struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(address))


def _hardware_address(mac: str) -> bytes:
    return struct.pack("H6s", _ARPHRD_ETHER, bytes.fromhex(mac.replace(":", "")))
