"""Sends calls to one API, and turns what goes wrong into the SDK's errors."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import lru_cache
from typing import TypeVar
from urllib.parse import urlencode

import httpx
import msgspec

from sandlot._http.call import Call, without_none
from sandlot._http.retry import RetryWindow
from sandlot._http.transport import Transport, is_loopback, tls_context
from sandlot.connection import Connection
from sandlot.errors import (
    ApiError,
    ConfigurationError,
    ConnectionFailedError,
    ProtocolError,
    api_error,
    invalid_request,
)
from sandlot_shared.protocol.wire import HOME_HEADER, Problem

T = TypeVar("T")

# The retry limit for when a person is waiting: the address has never answered, or after Ctrl-C.
BRIEF_RETRY_S = 5.0
_REDIRECTED = 307
_REGION_OF_PATH = re.compile(r"/v1/\w+/[a-z]{2}[a-z2-7]{16}([a-z0-9]+)")
_CONNECT_TIMEOUT_S = 10.0
# As long as four of a stream's keep-alive intervals.
_SILENCE_TIMEOUT_S = 60.0
# More than a server gives a wake by default: a minute for capacity and 15 for the transfer.
_WAKE_TIMEOUT_S = 1200.0


class Session:
    def __init__(self, connection: Connection, transport: type[Transport], retry_s: float) -> None:
        self.url, self.ca_file = connection.url, connection.ca_file
        try:
            self.base = httpx.URL(connection.url)
            self.tls = tls_context(self.base.scheme, connection.ca_file)
            self.transport = transport(self.base, self.tls)
        except (httpx.InvalidURL, ValueError, ImportError, OSError) as error:
            raise ConfigurationError(f"cannot connect to {self.url}: {error}") from error
        self.authorization = f"Bearer {connection.api_key}"
        self._retry_s = retry_s
        self._has_answered = False
        self._homes: dict[str, str] = {}

    def home_of(self, path: str) -> str:
        """The URL of the region that owns the id in this path, if an answer has named it."""
        found = _REGION_OF_PATH.match(path)
        return self._homes.get(found[1] if found else "", self.url).rstrip("/")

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
        """One attempt. The caller must release the response, which is a successful one."""
        # A streamed body can be sent only once, so send it straight to its region if that is known.
        request, response = await self._send_to(
            self.home_of(call.path) if callable(call.body) else None, call
        )
        if (home := self._learn_home(response)) and response.status_code == _REDIRECTED:
            await self._read(response)
            if callable(call.body):
                raise ConnectionFailedError(f"it must be sent again, to its region at {home}")
            request, response = await self._send_to(home, call)
        # The headers are in, so any wake is over and the normal timeout applies. httpcore reads
        # this value again when it starts on the body.
        request.extensions["timeout"]["read"] = _SILENCE_TIMEOUT_S + call.wait_s
        self._has_answered = True
        if not response.is_success:
            raise self._api_error(response, await self._read(response))
        return response

    async def drain(
        self, response: httpx.Response, consume: Callable[[bytes], Awaitable[None]]
    ) -> None:
        try:
            with self.connection_errors():
                async with aclosing(self.transport.chunks(response)) as chunks:
                    async for chunk in chunks:
                        await consume(chunk)
        finally:
            await self.transport.release(response)

    @contextmanager
    def connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            hint = "; is it running? See `sandlot status`" if is_loopback(self.base.host) else ""
            raise ConnectionFailedError(
                f"cannot reach Sandlot at {self.url} ({_describe(error)}){hint}"
            ) from error
        except httpx.RequestError as error:
            raise ConnectionFailedError(
                f"the connection to {self.url} broke ({_describe(error)})"
            ) from error

    async def _read(self, response: httpx.Response) -> bytes:
        parts: list[bytes] = []

        async def keep(chunk: bytes) -> None:
            parts.append(chunk)

        await self.drain(response, keep)
        return b"".join(parts)

    async def _send_to(self, home: str | None, call: Call) -> tuple[httpx.Request, httpx.Response]:
        request = self._request(home or self.url, call)
        with self.connection_errors():
            return request, await self.transport.send(request)

    def _learn_home(self, response: httpx.Response) -> str | None:
        region, _, url = str(response.headers.get(HOME_HEADER, "")).partition(" ")
        # The API key is sent there too, so never follow a redirect from HTTPS to HTTP.
        if not url.startswith(f"{self.base.scheme}://"):
            return None
        self._homes[region] = url
        return url

    def _request(self, base: str, call: Call) -> httpx.Request:
        query = without_none({**call.query, "wait": call.wait_s or None})
        try:
            url = _url(base, call.path + (f"?{urlencode(query, True)}" if query else ""))
        except (UnicodeEncodeError, httpx.InvalidURL) as error:
            raise invalid_request(f"a path or a filter cannot be sent: {error}") from None
        silence_s = _WAKE_TIMEOUT_S if call.may_wake else _SILENCE_TIMEOUT_S
        timeout = {
            "connect": _CONNECT_TIMEOUT_S,
            "read": silence_s + call.wait_s,
            "write": silence_s,
        }
        return httpx.Request(
            call.method,
            url,
            headers={"Authorization": self.authorization, **call.headers},
            content=self.transport.request_body(call.body) if callable(call.body) else call.body,
            extensions={"timeout": timeout},
        )

    def _api_error(self, response: httpx.Response, body: bytes) -> ApiError:
        status = response.status_code
        try:
            problem = msgspec.json.decode(body, type=Problem)
        except (ValueError, msgspec.DecodeError):
            message = f"{self.url} answered {status} {response.reason_phrase}"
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
