"""What becomes of a guest's connection. Nothing here does I/O."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from sandlot_shared.egress.entries import WEB_PORTS, Host, parse_host
from sandlot_shared.egress.rules import Rules
from sandlot_shared.wire import Denial
from sandlot_worker.gateway.opening import Opening

# DNS hands these out for a name whose own address a guest cannot dial, such as a loopback one.
STAND_INS = IPv4Network("240.0.0.0/8")


class Denied(Exception):
    def __init__(self, denial: Denial) -> None:
        super().__init__(denial.rule)
        self.denial = denial


class Attempt(NamedTuple):
    opening: Opening
    address: IPv4Address
    port: int
    names: Sequence[str] = ()
    """Those that we have resolved to the address, the latest first."""


class Route(NamedTuple):
    host: Host | None
    """Whom the gateway dials. For plain HTTP, the first request says."""
    opened: bool


def route(rules: Rules, attempt: Attempt) -> Route:
    """Raises `Denied`. The address that is dialled has a check of its own."""
    opening, address, port, names = attempt
    if opening.server_name is not None:
        host = parse_host(opening.server_name)
        if host is None:
            raise Denied(Denial(ascii(opening.server_name), port, "the SNI is not a host's name"))
        require(rules, host, port)
        if not rules.passes_unopened(host, port):
            return Route(host, opened=True)
        by_name = rules.mode != "public" or address in STAND_INS
        return Route(host if by_name else address, opened=False)
    if opening.kind == "http" and (rules.mode != "public" or rules.denies_names):
        return Route(None, opened=True)
    if rules.mode == "public":
        for name in names[:1]:
            require(rules, name, port)
        return Route(names[0] if names and address in STAND_INS else address, opened=False)
    if opening.kind == "tls":
        if denial := rules.denial(address, port):
            raise Denied(Denial(str(address), port, "TLS without an SNI") if names else denial)
        return Route(address, opened=not rules.passes_unopened(address, port))
    return Route(_host_of_other_protocol(rules, attempt), opened=False)


def require(rules: Rules, host: Host, port: int) -> None:
    if denial := rules.denial(host, port):
        raise Denied(denial)


def _host_of_other_protocol(rules: Rules, attempt: Attempt) -> Host:
    port = attempt.port
    hosts: list[Host] = [*attempt.names, attempt.address]
    allowed = [host for host in hosts if rules.denial(host, port) is None]
    for host in allowed:
        if port not in WEB_PORTS or rules.passes_unopened(host, port):
            return host
    if allowed:
        raise Denied(
            Denial(
                str(allowed[0]), port, "only HTTP and TLS pass on this port, outside passthrough"
            )
        )
    require(rules, hosts[0], port)
    raise AssertionError("no host was allowed")
