"""A client of the operators' API, and how a command finds that API."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from httpx_sse import aconnect_sse

from sandlot._http.transport import tls_context
from sandlot.connection import find_connection
from sandlot_cli.admin.access import control_settings, has_database_settings, with_store
from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.privileges import become_root, require_linux
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.discovery import data_dir_in_use
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.protocol import wire
from sandlot_shared.runtime import keys
from sandlot_shared.store import Store

T = TypeVar("T")

_PREFIX = "/v1/admin"
_KEY_VARIABLE = "SANDLOT_OPERATOR_KEY"
_TIMEOUT = httpx.Timeout(600, connect=10)
_PROBE_TIMEOUT_S = 5


class Unavailable(CliError):
    """The api or its database is not answering, so the call may work later."""


class AdminClient:
    def __init__(self, http: httpx.AsyncClient, is_in_process: bool = False) -> None:
        self._http = http
        self._is_in_process = is_in_process

    async def call(
        self, method: str, path: str, kind: type[T], body: object = None, **query: Any
    ) -> T:
        return self._decode(await self.send(method, path, body, **query), kind)

    async def send(self, method: str, path: str, body: object = None, **query: Any) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        try:
            answer = await self._http.request(
                method, _PREFIX + path, content=content, params=_given(query)
            )
        except httpx.RequestError as error:
            raise self._unreachable(error) from None
        except UnicodeError:
            raise CliError("an argument is not valid UTF-8") from None
        if not answer.is_success:
            raise self._refusal(answer)
        return answer.content

    async def pages(self, path: str, kind: type[T], **query: Any) -> AsyncIterator[T]:
        while True:
            page_kind: Any = wire.Page[kind]  # type: ignore[valid-type]
            page = await self.call("GET", path, page_kind, limit=1000, **query)
            for item in page.items:
                yield item
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    async def all(self, path: str, kind: type[T], **query: Any) -> list[T]:
        return [item async for item in self.pages(path, kind, **query)]

    async def follow(self, path: str, kind: type[T], **query: Any) -> AsyncIterator[T]:
        if self._is_in_process:
            raise CliError(f"only an api can stream events: set SANDLOT_URL and {_KEY_VARIABLE}")
        try:
            async with aconnect_sse(self._http, "GET", _PREFIX + path, params=_given(query)) as it:
                if not it.response.is_success:
                    await it.response.aread()
                    raise self._refusal(it.response)
                async for event in it.aiter_sse():
                    if event.event == "error":
                        raise CliError(self._decode(event.data.encode(), wire.Problem).detail)
                    if event.data:
                        yield self._decode(event.data.encode(), kind)
        except httpx.RequestError as error:
            raise self._unreachable(error) from None
        raise Unavailable("the api has ended the stream")

    def _decode(self, content: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.DecodeError:
            raise CliError(f"{self._http.base_url} does not answer as Sandlot's api") from None

    def _refusal(self, answer: httpx.Response) -> CliError:
        message = f"{self._http.base_url} answered {answer.status_code} {answer.reason_phrase}"
        with suppress(msgspec.DecodeError):
            message = msgspec.json.decode(answer.content, type=wire.Problem).detail
        return Unavailable(message) if answer.status_code in (502, 503, 504) else CliError(message)

    def _unreachable(self, error: httpx.RequestError) -> Unavailable:
        return Unavailable(f"{self._http.base_url} is not answering: {str(error) or repr(error)}")


def segment(name: str) -> str:
    """Quotes a name for a URL's path. It refuses one that would lead to another route."""
    if name in ("", ".", "..") or "/" in name:
        raise CliError(f"{name!r} is not a name")
    return quote(name, safe="", errors="replace")


def with_api(data_dir: Path | None, work: Callable[[AdminClient], Awaitable[T]]) -> T:
    """Uses the api if there is an operator's key for it, and otherwise the database.

    On the database it runs the api's own routes in this process, so both ways behave alike.
    """

    async def over(http: httpx.AsyncClient, is_in_process: bool = False) -> T:
        async with http:
            return await work(AdminClient(http, is_in_process))

    async def in_process(store: Store) -> T:
        from sandlot_api.admin.app import in_process_app  # Slow to import, and seldom needed.

        key = keys.read_key(control_settings(data_dir).encryption_key_file)
        app: Any = in_process_app(store, key)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://in-process")
        return await over(http, is_in_process=True)

    if http := _remote_api(data_dir) or _local_api(data_dir):
        return asyncio.run(over(http))
    return with_store(data_dir, in_process)


def _remote_api(data_dir: Path | None) -> httpx.AsyncClient | None:
    if data_dir or not (key := os.environ.get(_KEY_VARIABLE)):
        return None
    if not os.environ.get("SANDLOT_URL"):
        raise CliError(f"{_KEY_VARIABLE} is set, so set SANDLOT_URL too")
    found = find_connection(api_key=key)
    is_local = httpx.URL(found.url).host in ("localhost", "127.0.0.1", "::1")
    tls = tls_context(httpx.URL(found.url).scheme, found.ca_file)
    settings = _settings(found.url, found.api_key, trust_env=not is_local)
    return httpx.AsyncClient(**settings, verify=tls)


def _local_api(data_dir: Path | None) -> httpx.AsyncClient | None:
    """The local stack's api, unless it is down or refuses the key in the data folder."""
    if has_database_settings():
        return None
    require_linux()
    runtime = Runtime(data_dir := data_dir_in_use(data_dir))
    if not runtime.is_running():
        raise CliError(
            f"no stack is running in {data_dir}; run `sandlot up --detach`, "
            f"or set SANDLOT_URL and {_KEY_VARIABLE}"
        )
    become_root()
    with suppress(OSError, httpx.RequestError):
        key = DataFolder(data_dir).operator_key.read_text().strip()
        if summary := runtime.summary():
            settings = _settings(summary.own_url, key, trust_env=False)
            # The address is this host's own, whatever name its certificate is for.
            settings["verify"] = False
            with httpx.Client(**settings) as probe:
                if probe.get(f"{_PREFIX}/operator-keys", timeout=_PROBE_TIMEOUT_S).is_success:
                    return httpx.AsyncClient(**settings)
    return None


def _settings(url: str, key: str, trust_env: bool) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {key}"}
    return {"base_url": url, "headers": headers, "timeout": _TIMEOUT, "trust_env": trust_env}


def _given(query: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}
