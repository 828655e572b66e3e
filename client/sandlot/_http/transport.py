"""The only code that differs between the blocking and the asyncio SDK: how to wait."""

import asyncio
import ipaddress
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import suppress
from functools import cache
from typing import Any, Protocol, TypeVar

import httpx
from httpx_sse import EventSource, ServerSentEvent

T = TypeVar("T")
Reader = Callable[[], bytes]

# Connections are not capped: each waiting command holds one, so a cap could block the call that
# kills it. Idle ones expire before the server's 330 s, so no request meets a closing connection.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=300)
# A call may rightly be silent for many minutes. These probes find a vanished host within 25 s.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class Transport(Protocol):
    def __init__(self, url: httpx.URL, tls: ssl.SSLContext) -> None: ...

    async def send(self, request: httpx.Request) -> httpx.Response:
        """Returns once the headers are in. The caller must `release` the response."""

    async def release(self, response: httpx.Response) -> None: ...

    def chunks(self, response: httpx.Response) -> AsyncGenerator[bytes, None]: ...

    def events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]: ...

    def request_body(self, read: Reader) -> Any:
        """A request body that httpx streams until `read` returns no bytes."""

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, disk_work: Callable[[], T]) -> T: ...

    async def shield(self, cleanup: Coroutine[Any, Any, T]) -> T:
        """Runs to its end even if the caller is canceled."""

    async def close(self) -> None: ...


class BlockingTransport:
    """Its coroutines block and never suspend, so they run without an event loop."""

    def __init__(self, url: httpx.URL, tls: ssl.SSLContext) -> None:
        self._settings = _pool_settings(url, tls)
        self._pool = httpx.HTTPTransport(**self._settings)
        self._pid = os.getpid()

    async def send(self, request: httpx.Request) -> httpx.Response:
        if self._pid != os.getpid():
            # A forked child that used its parent's sockets would read its parent's answers.
            self._pool, self._pid = httpx.HTTPTransport(**self._settings), os.getpid()
        return self._pool.handle_request(request)

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def chunks(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        for chunk in response.iter_bytes():
            yield chunk

    async def events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]:
        for event in EventSource(response).iter_sse():
            yield event

    def request_body(self, read: Reader) -> Any:
        return iter(read, b"")

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, disk_work: Callable[[], T]) -> T:
        return disk_work()

    async def shield(self, cleanup: Coroutine[Any, Any, T]) -> T:
        return await cleanup

    async def close(self) -> None:
        self._pool.close()


class AsyncioTransport:
    """Keeps a pool for each event loop, since a connection works only on the loop that made it."""

    def __init__(self, url: httpx.URL, tls: ssl.SSLContext) -> None:
        self._settings = _pool_settings(url, tls)
        self._pools: dict[
            asyncio.AbstractEventLoop, tuple[httpx.AsyncHTTPTransport, AsyncGenerator[None, None]]
        ] = {}

    async def send(self, request: httpx.Request) -> httpx.Response:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            pool = httpx.AsyncHTTPTransport(**self._settings)
            lifetime = self._pool_lifetime(loop, pool)
            self._pools[loop] = pool, lifetime
            await anext(lifetime)
        return await self._pools[loop][0].handle_async_request(request)

    async def _pool_lifetime(
        self, loop: asyncio.AbstractEventLoop, pool: httpx.AsyncHTTPTransport
    ) -> AsyncGenerator[None, None]:
        # A loop closes its open async generators when it ends, which is asyncio's only shutdown
        # hook.
        try:
            yield
        finally:
            self._pools.pop(loop, None)
            await pool.aclose()

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def chunks(self, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        async for chunk in response.aiter_bytes():
            yield chunk

    def events(self, response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]:
        return EventSource(response).aiter_sse()

    async def request_body(self, read: Reader) -> AsyncIterator[bytes]:
        while chunk := await asyncio.to_thread(read):
            yield chunk

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, disk_work: Callable[[], T]) -> T:
        return await asyncio.to_thread(disk_work)

    async def shield(self, cleanup: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(cleanup)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            # Wait for the clean-up. If the caller returned now, the loop might end and cancel it.
            while not task.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            raise

    async def close(self) -> None:
        if entry := self._pools.get(asyncio.get_running_loop()):
            await entry[1].aclose()


def _pool_settings(url: httpx.URL, tls: ssl.SSLContext) -> dict[str, Any]:
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    # Each system has only some of the names.
    for name in _PROBES.keys() & vars(socket).keys():
        options.append((socket.IPPROTO_TCP, getattr(socket, name), _PROBES[name]))
    return {"verify": tls, "proxy": proxy_for(url), "limits": _LIMITS, "socket_options": options}


def tls_context(scheme: str, ca_file: str | None) -> ssl.SSLContext:
    """Trusts the usual roots, and each certificate in `ca_file`, whether or not it is a root."""
    if ca_file is None:
        return _usual_context(scheme)
    context = httpx.create_ssl_context()
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        raise OSError(f"cannot use the CA file {ca_file}: {error.strerror}") from None
    return context


@cache
def _usual_context(scheme: str) -> ssl.SSLContext:
    if scheme == "https":
        return httpx.create_ssl_context()
    # Without a context httpx loads every root certificate, which takes longer than a create.
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def proxy_for(url: httpx.URL) -> str | None:
    if is_loopback(url.host) or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
