"""Keeps skopeo from reaching addresses that are not public.

A registry chooses where its client goes next: by a redirect, a token realm, a layer's URL or its
DNS. So skopeo runs in an empty network namespace, and its only way out is a proxy that resolves
each name once and connects to the address that it checked. A proxy alone would not do, because Go
never uses one for a loopback address.
"""

import asyncio
import base64
import fcntl
import os
import re
import socket
import ssl
import struct
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Self
from urllib.parse import SplitResult, unquote, urlsplit

from sandlot_shared.domain.egress.addresses import blocked_reason, is_own_address
from sandlot_worker.microvm.host.namespaces import inside

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CONNECT_TIMEOUT_S = 30
_CHUNK_BYTES = 256 * 1024
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_NAT64 = IPv6Network("64:ff9b::/96")
_PORT_OF_SCHEME = {"http": 80, "https": 443}
_HOP_HEADERS = (b"connection:", b"proxy-connection:", b"proxy-authorization:")
_LOOPBACK_DIAL = re.compile(r"dial tcp ((?:127\.[0-9.]+|\[::1\]):[0-9]+): connect")


class _NotPublic(Exception):
    pass


class RegistryProxy:
    """`private_registries` are the operator's exceptions, each as `host` or `host:port`."""

    def __init__(self, private_registries: list[str]) -> None:
        self._exceptions = {each for entry in private_registries for each in _endpoints(entry)}
        self._cleanup = AsyncExitStack()
        self._connections: set[asyncio.Task[None]] = set()
        self._refused: str | None = None
        self._unreachable: str | None = None
        self.namespace_fd = -1
        self.environ: dict[str, str] = {}
        """The variables that point a program in the namespace at the proxy."""

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self._close_connections)
            listeners: list[tuple[socket.socket, Callable[..., Awaitable[Streams]]]] = []
            with inside("net"):
                self.namespace_fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
                cleanup.callback(os.close, self.namespace_fd)
                with socket.socket() as control:
                    fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
                # A listed registry on the host's loopback gets the same address in the namespace.
                for address, (host, port) in self._on_loopback().items():
                    listener = cleanup.enter_context(socket.create_server(address))
                    listeners.append((listener, partial(self._open_listed, host, port)))
                proxy = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
                listeners.append((proxy, self._open_requested))
            url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            self.environ = {"HTTP_PROXY": url, "HTTPS_PROXY": url}
            for listener, open_far in listeners:
                server = await asyncio.start_server(partial(self._accept, open_far), sock=listener)
                cleanup.callback(server.close)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def explain(self, errors: str) -> str:
        """Why skopeo failed. Its own `errors` do not say what became of a connection out here."""
        dialed = _LOOPBACK_DIAL.search(errors)
        if refused := self._refused or (dialed and dialed[1]):
            return refusal_of(refused)
        return f"{errors} ({self._unreachable})" if self._unreachable else errors

    def _on_loopback(self) -> dict[tuple[str, int], tuple[str, int]]:
        return {
            ("127.0.0.1" if host == "localhost" else host, port): (host, port)
            for host, port in sorted(self._exceptions)
            if is_loopback(host)
        }

    def _accept(
        self,
        open_far: Callable[..., Awaitable[Streams]],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._connections.add(task := asyncio.create_task(self._relay(open_far, reader, writer)))
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    def _close_connections(self) -> None:
        for task in self._connections:
            task.cancel()

    async def _relay(
        self,
        open_far: Callable[..., Awaitable[Streams]],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        try:
            far_reader, far_writer = await open_far(reader, writer)
        except _NotPublic as refusal:
            self._refused = str(refusal)[:300]
            writer.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
            return
        except (OSError, ValueError, EOFError, asyncio.LimitOverrunError):
            writer.write(b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 0\r\n\r\n")
            return
        copies = [
            asyncio.create_task(_copy(*ends))
            for ends in ((reader, far_writer), (far_reader, writer))
        ]
        try:
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in copies:
                each.cancel()
            far_writer.transport.abort()

    async def _open_listed(self, host: str, port: int, *_: object) -> Streams:
        return await self._connect(host, port, None)

    async def _open_requested(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Streams:
        """Takes a CONNECT or a plain request. Its connection then leads to that one host alone."""
        first, *headers = (await reader.readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n")
        method, target, version = first.decode("ascii").split(" ")
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        if not (url.hostname and url.scheme in _PORT_OF_SCHEME):
            raise ValueError("not a request for a proxy")
        upstream = _upstream_for(url.scheme, url.hostname)
        far = await self._connect(url.hostname, url.port or _PORT_OF_SCHEME[url.scheme], upstream)
        if is_tunnel and not upstream:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            return far
        headers = [each for each in headers if not each.lower().startswith(_HOP_HEADERS)]
        if not is_tunnel:
            # The client would otherwise send its next request, for any host, on this connection.
            headers.append(b"Connection: close")
        if upstream is None:
            target = url._replace(scheme="", netloc="").geturl() or "/"
        elif upstream.username:
            login = f"{unquote(upstream.username)}:{unquote(upstream.password or '')}"
            headers.append(b"Proxy-Authorization: Basic " + base64.b64encode(login.encode()))
        far[1].write(b"\r\n".join([f"{method} {target} {version}".encode(), *headers, b"", b""]))
        return far

    async def _connect(self, host: str, port: int, upstream: SplitResult | None) -> Streams:
        try:
            addresses = await self._checked_addresses(host, port, may_be_unknown=bool(upstream))
            if upstream:
                return await _connect_upstream(upstream)
            for address in addresses[:-1]:
                with suppress(OSError):
                    return await _open(address, port)
            return await _open(addresses[-1], port)
        except OSError as error:
            self._unreachable = f"cannot reach {host[:255]}:{port}: {str(error) or 'timed out'}"
            raise

    async def _checked_addresses(self, host: str, port: int, may_be_unknown: bool) -> list[str]:
        try:
            addresses = await _resolve(host)
        except socket.gaierror:
            if may_be_unknown:
                return []  # The operator's proxy may know the name.
            raise
        if (host, port) not in self._exceptions and not all(map(_is_public, addresses)):
            raise _NotPublic(f"{host}:{port}")
        return addresses


def is_loopback(host: str) -> bool:
    """Whether skopeo dials the host by itself, and not through the proxy."""
    return bool(re.fullmatch(r"localhost|127(\.[0-9]{1,3}){3}", host))


def refusal_of(address: str) -> str:
    return f"{address} is not public, and not in SANDLOT_PRIVATE_REGISTRIES"


def _endpoints(entry: str) -> Iterator[tuple[str, int]]:
    host, _, port = entry.partition(":")
    if not port:
        yield from ((host, each) for each in _PORT_OF_SCHEME.values())
    elif port.isdecimal() and 0 < int(port) < 2**16:
        yield host, int(port)


async def _resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(each[4][0]) for each in found]


def _is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if not (address.ipv4_mapped or address in _NAT64):
            return address.is_global
        address = IPv4Address(address.packed[-4:])
    return not (blocked_reason(address, []) or is_own_address(address))


def _upstream_for(scheme: str, host: str) -> SplitResult | None:
    """The operator's proxy for this host, from the usual variables."""
    proxies = urllib.request.getproxies_environment()
    if not (url := proxies.get(scheme)) or urllib.request.proxy_bypass(host):
        return None
    # Go also takes ranges in NO_PROXY, and urllib does not.
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return None
    return urlsplit(url if "://" in url else f"http://{url}")


async def _connect_upstream(proxy: SplitResult) -> Streams:
    if not (proxy.hostname and proxy.scheme in _PORT_OF_SCHEME):
        raise OSError("the worker's proxy must be an http:// or https:// address")
    tls = ssl.create_default_context() if proxy.scheme == "https" else None
    return await _open(proxy.hostname, proxy.port or _PORT_OF_SCHEME[proxy.scheme], tls)


async def _open(host: str, port: int, tls: ssl.SSLContext | None = None) -> Streams:
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        return await asyncio.open_connection(host, port, ssl=tls, limit=_CHUNK_BYTES)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # uvloop raises RuntimeError for a write to a connection that has closed.
    with suppress(OSError, RuntimeError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()
