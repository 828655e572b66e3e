"""Decides whether a guest's connection is denied, tunneled or intercepted. No I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from sandlot_shared.domain.egress.entries import WEB_PORTS, Host, parse_host
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.wire import Denial
from sandlot_worker.egress.gateway.sniff import Opening

# DNS answers with one of these if a guest cannot dial a name's real address, such as a loopback
# one.
SYNTHETIC_ADDRESSES = IPv4Network("240.0.0.0/8")


class Denied(Exception):
    def __init__(self, denial: Denial) -> None:
        super().__init__(denial.rule)
        self.denial = denial


class Attempt(NamedTuple):
    opening: Opening
    address: IPv4Address
    port: int
    names: Sequence[str] = ()
    """The names that the gateway has resolved to this address, the latest first."""


class Route(NamedTuple):
    host: Host | None
    """The host to dial. None for plain HTTP, where the first request names it."""
    intercepted: bool


def route(rules: Rules, attempt: Attempt) -> Route:
    """Applies the rules, or raises `Denied`. The resolved address is checked when it is dialed."""
    opening, address, port, names = attempt
    if opening.server_name is not None:
        host = parse_host(opening.server_name)
        if host is None:
            raise Denied(Denial(ascii(opening.server_name), port, "the SNI is not a host's name"))
        require(rules, host, port)
        if not rules.is_passthrough(host, port):
            return Route(host, intercepted=True)
        by_name = rules.mode != "public" or address in SYNTHETIC_ADDRESSES
        return Route(host if by_name else address, intercepted=False)
    if opening.kind == "http" and (rules.mode != "public" or rules.denies_names):
        return Route(None, intercepted=True)
    if rules.mode == "public":
        for name in names[:1]:
            require(rules, name, port)
        return Route(
            names[0] if names and address in SYNTHETIC_ADDRESSES else address, intercepted=False
        )
    if opening.kind == "tls":
        if denial := rules.denial(address, port):
            raise Denied(Denial(str(address), port, "TLS without an SNI") if names else denial)
        return Route(address, intercepted=not rules.is_passthrough(address, port))
    return Route(_host_of_other_protocol(rules, attempt), intercepted=False)


def require(rules: Rules, host: Host, port: int) -> None:
    if denial := rules.denial(host, port):
        raise Denied(denial)


def _host_of_other_protocol(rules: Rules, attempt: Attempt) -> Host:
    port = attempt.port
    hosts: list[Host] = [*attempt.names, attempt.address]
    allowed = [host for host in hosts if rules.denial(host, port) is None]
    for host in allowed:
        if port not in WEB_PORTS or rules.is_passthrough(host, port):
            return host
    if allowed:
        raise Denied(
            Denial(
                str(allowed[0]), port, "only HTTP and TLS pass on this port, outside passthrough"
            )
        )
    require(rules, hosts[0], port)
    raise AssertionError("no host was allowed")
