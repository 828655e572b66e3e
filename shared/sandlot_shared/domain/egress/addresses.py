"""The addresses that no network mode lets a sandbox reach."""

import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network

# Listed here, because `is_global` differs between releases of Python.
_NOT_PUBLIC = {
    IPv4Network(network): kind
    for kind, networks in {
        "a loopback address": ("127.0.0.0/8", "0.0.0.0/8"),
        "a link-local address": ("169.254.0.0/16",),
        "a private address": ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
        # Azure's metadata address lies in a public range.
        "a cloud's metadata address": ("168.63.129.16/32",),
        "a reserved address": (
            *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15"),
            *("198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
        ),
    }.items()
    for network in networks
}
_RTM_NEWROUTE, _RTM_GETROUTE, _RTA_DST, _RTN_LOCAL = 24, 26, 1, 2


def blocked_reason(
    address: IPv4Address,
    opened: Sequence[IPv4Network],
    *,
    is_own: bool = False,
    setting: str = "SANDLOT_EGRESS_PRIVATE_CIDRS",
) -> str | None:
    """Why the address is blocked, or None if it is public or the operator opened its range."""
    kinds = (kind for network, kind in _NOT_PUBLIC.items() if address in network)
    kind = next(kinds, "the host's own address" if is_own else None)
    if kind is None or any(address in network for network in opened):
        return None
    return f"{address} is {kind}, and not in {setting}"


def parse_ranges(text: str | None) -> list[IPv4Network]:
    """Parses ranges that are separated by commas or spaces. Raises `ValueError`."""
    return [IPv4Network(word) for word in (text or "").replace(",", " ").split()]


def is_own_address(address: IPv4Address) -> bool:
    """Whether the address belongs to this host.

    It asks the kernel each time, because a host's addresses can change.
    """
    route = struct.pack("=BB10xHH4s", socket.AF_INET, 32, 8, _RTA_DST, address.packed)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("=IHH8x", 16 + len(route), _RTM_GETROUTE, 1) + route)
        message_type, route_type = struct.unpack_from("=4xH17xB", kernel.recv(4096))
    return (message_type, route_type) == (_RTM_NEWROUTE, _RTN_LOCAL)
