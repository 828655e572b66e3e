"""Sends calls to the first address that answers, and turns failures into the SDK's errors."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import lru_cache
from typing import TypeVar
from urllib.parse import urlencode

import httpx
import msgspec

from sandlot._http.addresses import Address, Addresses
from sandlot._http.call import Call, without_none
from sandlot._http.retry import RetryWindow, is_outage
from sandlot._http.transport import Transport, is_loopback, tls_context
from sandlot.connection import Connection
from sandlot.errors import (
    ApiError,
    ConfigurationError,
    ConnectionFailedError,
    ProtocolError,
    SandlotError,
    api_error,
    invalid_request,
)
from sandlot_shared.protocol.wire import HOME_HEADER, REGION_HEADER, Problem

T = TypeVar("T")

# The retry limit for when a person is waiting: the address has never answered, or after Ctrl-C.
BRIEF_RETRY_S = 5.0
_CONNECT_TIMEOUT_S = 10.0
_FAILOVER_TIMEOUT_S = 4.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout)
# As long as four of a stream's keep-alive intervals.
_SILENCE_TIMEOUT_S = 60.0
# More than a server gives a wake by default: a minute for capacity and 15 for the transfer.
_WAKE_TIMEOUT_S = 1200.0


class Session:
    def __init__(self, connection: Connection, transport: type[Transport], retry_s: float) -> None:
        self.url, self.ca_file = connection.url, connection.ca_file
        try:
            self.addresses = Addresses(connection.urls)
            bases = {each.url: each.base for each in self.addresses.all}
            self.tls = tls_context(max(each.scheme for each in bases.values()), self.ca_file)
            self._transports = {url: transport(base, self.tls) for url, base in bases.items()}
        except (httpx.InvalidURL, ValueError, ImportError, OSError) as error:
            shown = ", ".join(connection.urls)
            raise ConfigurationError(f"cannot connect to {shown}: {error}") from error
        self.transport = self._transports[self.url]
        """For all but sending, which each address's own transport does."""
        self.has_fallbacks = bool(connection.fallbacks)
        self.authorization = f"Bearer {connection.api_key}"
        self._retry_s = retry_s
        self._has_answered = False

    async def close(self) -> None:
        for each in self._transports.values():
            await each.close()

    def retry_window(self, *, brief: bool = False) -> RetryWindow:
        def limit_s() -> float:
            patient = self._has_answered and not brief
            return self._retry_s if patient else min(self._retry_s, BRIEF_RETRY_S)

        return RetryWindow(limit_s, self.transport.sleep)

    async def fetch(self, call: Call, answer: type[T], *, brief: bool = False) -> T:
        return decode(await self.send(call, brief=brief), answer)

    async def send(self, call: Call, *, brief: bool = False) -> bytes:
        async def attempt() -> bytes:
            return await self.send_once(call)

        return await self.retry_window(brief=brief).retry(attempt)

    async def send_once(self, call: Call) -> bytes:
        return await self._read(await self.open(call))

    async def open(self, call: Call) -> httpx.Response:
        """Tries each address once, until one serves it. The caller must release the response."""
        is_streamed, failures = callable(call.body), list[SandlotError]()
        for address in self.addresses.in_order(call.path, call.sent_to if is_streamed else ()):
            try:
                return await self._open_at(address, call)
            except SandlotError as error:
                # Only the caller can start a streamed body again.
                is_spent = is_streamed and not isinstance(error.__cause__, _NEVER_SENT)
                if is_spent or not (self.has_fallbacks and is_outage(error)):
                    raise
                failures.append(error)
        if answers := [each for each in failures if isinstance(each, ApiError)]:
            raise answers[0]
        raise ConnectionFailedError("; ".join(map(str, failures))) from failures[0]

    async def drain(
        self, response: httpx.Response, consume: Callable[[bytes], Awaitable[None]]
    ) -> None:
        try:
            with self.connection_errors(address_of(response)):
                async with aclosing(self.transport.chunks(response)) as chunks:
                    async for chunk in chunks:
                        await consume(chunk)
        finally:
            await self.transport.release(response)

    @contextmanager
    def connection_errors(self, address: Address) -> Iterator[None]:
        began_at = time.monotonic()
        try:
            yield
        except httpx.RequestError as error:
            has_timed_out = isinstance(error, httpx.TimeoutException)
            address.avoid(time.monotonic() - began_at if has_timed_out else 0)
            why = f"the connection to {address.url} broke ({_describe(error)})"
            if isinstance(error, _NEVER_SENT):
                why = f"cannot reach Sandlot at {address.url} ({_describe(error)})"
                if is_loopback(address.base.host) and not self.has_fallbacks:
                    why += "; is it running? See `sandlot status`"
            raise ConnectionFailedError(why) from error

    async def _open_at(self, address: Address, call: Call) -> httpx.Response:
        request = self._request(address, call)
        call.sent_to.append(address.url)
        with self.connection_errors(address):
            try:
                response = await self._transports[address.url].send(request)
            except _NEVER_SENT:
                call.sent_to.pop()
                raise
        response.extensions["address"] = address
        address.region = response.headers.get(REGION_HEADER, address.region)
        # The headers are in, so any wake is over and the normal timeout applies. httpcore reads
        # this value again when it starts on the body.
        request.extensions["timeout"]["read"] = _SILENCE_TIMEOUT_S + call.wait_s
        self._has_answered = True
        if response.is_success:
            return response
        error = _api_error(address, response, await self._read(response))
        # With that header, it is another region that has the trouble.
        if is_outage(error) and HOME_HEADER not in response.headers:
            address.avoid()
        raise error

    async def _read(self, response: httpx.Response) -> bytes:
        parts: list[bytes] = []

        async def keep(chunk: bytes) -> None:
            parts.append(chunk)

        await self.drain(response, keep)
        return b"".join(parts)

    def _request(self, address: Address, call: Call) -> httpx.Request:
        query = without_none({**call.query, "wait": call.wait_s or None})
        try:
            url = _url(address.url, call.path + (f"?{urlencode(query, True)}" if query else ""))
        except (UnicodeEncodeError, httpx.InvalidURL) as error:
            raise invalid_request(f"a path or a filter cannot be sent: {error}") from None
        silence_s = _WAKE_TIMEOUT_S if call.may_wake else _SILENCE_TIMEOUT_S
        timeout = {
            "connect": _FAILOVER_TIMEOUT_S if self.has_fallbacks else _CONNECT_TIMEOUT_S,
            "read": silence_s + call.wait_s,
            "write": silence_s,
        }
        routing = self.addresses.headers_for(call, address)
        return httpx.Request(
            call.method,
            url,
            headers={"Authorization": self.authorization, **call.headers, **routing},
            content=self.transport.request_body(call.body) if callable(call.body) else call.body,
            extensions={"timeout": timeout},
        )


def address_of(response: httpx.Response) -> Address:
    address: Address = response.extensions["address"]
    return address


def _api_error(address: Address, response: httpx.Response, body: bytes) -> ApiError:
    status = response.status_code
    try:
        problem = msgspec.json.decode(body, type=Problem)
    except (ValueError, msgspec.DecodeError):
        message = f"{address.url} answered {status} {response.reason_phrase}"
        return api_error(message, f"http_{status}", status)
    return api_error(problem.detail, problem.code, status)


def decode(body: bytes | str, answer: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=answer)
    except (ValueError, msgspec.DecodeError) as error:
        raise ProtocolError(f"the server's answer cannot be read: {error}") from error


@lru_cache(maxsize=64)
def _url(base: str, target: str) -> httpx.URL:
    """Cached, because httpx is slow to parse a URL and every create uses the same one."""
    return httpx.URL(base.partition("#")[0].rstrip("/") + target)


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__
