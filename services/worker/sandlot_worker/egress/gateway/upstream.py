"""The gateway's side towards the internet: its resolver, its sockets and its trusted roots."""

import asyncio
import socket
import ssl
from contextlib import suppress
from ipaddress import IPv4Address, ip_address

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.rdatatype
import dns.resolver

from sandlot_shared.domain.egress.addresses import blocked_reason, is_own_address, parse_ranges
from sandlot_shared.domain.egress.entries import Host
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.wire import Denial
from sandlot_shared.runtime.settings import EgressSettings, SettingsError, split_address
from sandlot_worker.egress.gateway.routing import Denied
from sandlot_worker.egress.gateway.streams import TcpStream
from sandlot_worker.egress.gateway.tls import HTTP1, HTTP2, TlsStream

_RESOLVE_TIMEOUT_S = 4.5
_CONNECT_TIMEOUT_S = 10
_MAX_ADDRESSES_TRIED = 3
_CACHED_ANSWERS = 4096


class Unreachable(Exception):
    """The policy allows the connection, but the server cannot be reached."""


class Upstream:
    def __init__(self, settings: EgressSettings) -> None:
        """Raises `SettingsError`."""
        self._resolver = _resolver(settings.egress_dns)
        self._tls = ssl.create_default_context()
        try:
            self._opened = parse_ranges(settings.egress_private_cidrs)
        except ValueError as error:
            raise SettingsError(f"SANDLOT_EGRESS_PRIVATE_CIDRS: {error}") from None
        try:
            if settings.egress_ca_file:
                self._tls.load_verify_locations(settings.egress_ca_file)
        except OSError as error:
            raise SettingsError(
                f"SANDLOT_EGRESS_CA_FILE={settings.egress_ca_file}: {error}"
            ) from None

    async def handshake(self, server: TcpStream, host: Host, *, offer_http2: bool) -> TlsStream:
        # A connection copies this list when it is made, which is before anything yields. A second
        # context would have to load all the roots again.
        self._tls.set_alpn_protocols([HTTP2, HTTP1] if offer_http2 else [HTTP1])
        try:
            return await TlsStream.over(server, self._tls, str(host))
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"its certificate is not valid: {error.verify_message}") from None
        except OSError as error:
            raise Unreachable(f"TLS failed: {error}") from None

    async def resolve(self, name: str, kind: dns.rdatatype.RdataType) -> dns.resolver.Answer:
        return await self._resolver.resolve(
            dns.name.from_text(name), kind, raise_on_no_answer=False, search=False
        )

    async def addresses_of(self, host: Host) -> list[IPv4Address]:
        if isinstance(host, IPv4Address):
            return [host]
        try:
            answer = await self.resolve(host, dns.rdatatype.A)
        except dns.resolver.NXDOMAIN:
            raise Unreachable(f"{host} does not exist") from None
        except dns.exception.DNSException:
            raise Unreachable(f"the resolver gave no answer for {host}") from None
        return [IPv4Address(each.address) for each in answer.rrset or ()]

    def reachable(
        self, rules: Rules, host: Host, addresses: list[IPv4Address], port: int | None
    ) -> list[IPv4Address]:
        """The addresses that the guest may reach. Raises `Denied` if all are filtered out."""
        passed, rule = [], ""
        for address in addresses:
            denial = rules.explicit_denial(address, port)
            why = (
                denial.rule
                if denial
                else blocked_reason(address, self._opened, is_own=is_own_address(address))
            )
            if why:
                rule = why
            else:
                passed.append(address)
        if rule and not passed:
            raise Denied(Denial(str(host), port, rule))
        return passed


async def connect(addresses: list[IPv4Address], port: int) -> tuple[socket.socket, IPv4Address]:
    why = "it has no IPv4 address"
    for address in addresses[:_MAX_ADDRESSES_TRIED]:
        server = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await asyncio.get_running_loop().sock_connect(server, (str(address), port))
            return server, address
        except BaseException as error:
            server.close()
            if not isinstance(error, OSError):
                raise
            why = error.strerror or "timed out"
    raise Unreachable(f"cannot connect: {why}")


def _resolver(setting: str | None) -> dns.asyncresolver.Resolver:
    resolver = dns.asyncresolver.Resolver(configure=False)
    if setting:
        resolver.nameservers = [_nameserver(each) for each in setting.replace(",", " ").split()]
    else:
        # A host without a resolver can still run sandboxes.
        with suppress(dns.resolver.NoResolverConfiguration):
            resolver.read_resolv_conf("/etc/resolv.conf")
    resolver.lifetime = _RESOLVE_TIMEOUT_S
    resolver.cache = dns.resolver.LRUCache(_CACHED_ANSWERS)
    return resolver


def _nameserver(text: str) -> dns.nameserver.Nameserver:
    with suppress(ValueError):
        return dns.nameserver.Do53Nameserver(str(ip_address(text)))
    with suppress(ValueError):
        address, port = split_address(text)
        if 0 < port < 2**16:
            return dns.nameserver.Do53Nameserver(str(ip_address(address)), port)
    raise SettingsError(f"SANDLOT_EGRESS_DNS: {text!r} is not an address with an optional port")
