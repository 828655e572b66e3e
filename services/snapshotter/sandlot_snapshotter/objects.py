"""The object store, a folder or S3, with its errors turned into causes."""

import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import obstore
import tenacity
from obstore import exceptions
from obstore.store import LocalStore, S3Store

from sandlot_shared.errors import Cause, Failed
from sandlot_shared.files import sync_path
from sandlot_shared.retries import log_retry
from sandlot_shared.settings import SettingsError
from sandlot_snapshotter.concurrency import blocking
from sandlot_snapshotter.location import store_location

T = TypeVar("T")

_PATIENCE_S = 5
_SILENCE = timedelta(seconds=10)
_FULL = re.compile(
    r"No space left|quota exceeded|QuotaExceeded|StorageFull|507 Insufficient Storage", re.I
)
_REFUSED = re.compile(r"NoSuchBucket|40[13] (Unauthorized|Forbidden)")
# A server's answer may quote the credentials, so only these parts of an error are passed on.
_REASONS = [
    re.compile(pattern)
    for pattern in (
        r"<Code>(\w{1,64})</Code>",
        r"status code: (\d{3}[ A-Za-z]{0,40})",
        r"([A-Z][a-z /-]{1,40}) \(os error \d+\)",
        r"(Connection refused|timed out|TimedOut|dns error)",
    )
]


class _Hiccup(Failed):
    """Worth another try."""


class _Absent(Exception):
    pass


def open_objects(store_url: str | None, data_dir: str) -> "Objects":
    """Reaches no server, so the service starts while S3 is down."""
    location = store_location(store_url, data_dir)
    try:
        if isinstance(location, Path):
            location.mkdir(0o700, parents=True, exist_ok=True)
            return FolderObjects(location)
        url = urlsplit(location)
        store = S3Store(
            url.netloc,
            prefix=url.path.strip("/") or None,
            config={"region": url.query.removeprefix("region=")} if url.query else None,
            client_options={
                "allow_http": _endpoint().startswith("http://"),
                "connect_timeout": timedelta(seconds=4),
                "read_timeout": _SILENCE,
                "timeout": timedelta(seconds=120),
            },
            retry_config={"max_retries": 0},
        )
    except (OSError, exceptions.BaseError) as error:
        raise SettingsError(f"SANDLOT_STORE_URL: cannot use {location}: {_reason(error)}") from None
    return Objects(store)


def _endpoint() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


class Objects:
    """Every method raises `Failed` if the store is full or out of reach."""

    def __init__(self, store: LocalStore | S3Store) -> None:
        self._store = store
        self._failing_since: float | None = None
        self._last_failure = 0.0

    async def get(self, key: str, limit_bytes: int) -> memoryview | None:
        """None if there is no such object. One above the limit comes back empty, unread."""

        async def request() -> memoryview:
            result = await obstore.get_async(self._store, key)
            fits = result.meta["size"] <= limit_bytes
            return memoryview(await result.bytes_async() if fits else b"")

        with suppress(_Absent):
            return await self._insist(request)
        return None

    async def put(self, key: str, data: bytes) -> None:
        """Returns once the store has given the same bytes back."""

        async def request() -> None:
            await obstore.put_async(self._store, key, data, use_multipart=False)
            await self._flush(key)
            result = await obstore.get_async(self._store, key)
            echo = memoryview(await result.bytes_async())
            # Far faster than comparing a view, which goes item by item.
            if len(echo) != len(data) or not data.startswith(echo):
                raise _Hiccup(Cause.SNAPSHOT_DAMAGED, "the object store altered what it was given")

        await self._insist(request, may_be_absent=False)

    async def put_if_absent(self, key: str, data: bytes) -> None:
        async def request() -> None:
            with suppress(exceptions.AlreadyExistsError):
                await obstore.put_async(self._store, key, data, mode="create")
            await self._flush(key)

        await self._insist(request, may_be_absent=False)
        await self.settle(key)

    async def sizes(self, folder: str) -> dict[str, int]:
        """Of each object in the folder, by name."""

        async def request() -> dict[str, int]:
            return {
                each["path"].rpartition("/")[2]: each["size"]
                async for page in obstore.list(self._store, folder, chunk_size=1000)
                for each in page
            }

        return await self._insist(request, may_be_absent=False)

    async def delete(self, key: str) -> None:
        with suppress(_Absent):
            await self._insist(lambda: obstore.delete_async(self._store, key))

    async def settle(self, key: str) -> None:
        """Makes the object, and the names of all that was put beside it, outlast a power cut."""

    async def sweep(self, folder: str) -> None:
        """Removes what no listing shows from a folder that nobody writes to any more."""

    async def _flush(self, key: str) -> None:
        """S3 answers a write only once it is durable."""

    async def _insist(self, request: Callable[[], Awaitable[T]], may_be_absent: bool = True) -> T:
        async def attempt() -> T:
            started = time.monotonic()
            try:
                result = await request()
            except (OSError, exceptions.BaseError) as error:
                absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
                if absent and may_be_absent and not _REFUSED.search(str(error)):
                    self._failing_since = None
                    raise _Absent from None
                if self._failing_since is None or started - self._last_failure > _PATIENCE_S:
                    self._failing_since = started
                self._last_failure = time.monotonic()
                raise _failure(error) from None
            self._failing_since = None
            return result

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Hiccup),
            stop=self._should_give_up,
            wait=tenacity.wait_exponential(0.05, max=1),
            before_sleep=log_retry("a request to the object store failed"),
            reraise=True,
        )(attempt)

    def _should_give_up(self, state: tenacity.RetryCallState) -> bool:
        """Requests share their patience, or a queue of jobs would each wait out one outage."""
        since = state.start_time
        if state.attempt_number > 1 and self._failing_since is not None:
            since = min(since, self._failing_since)
        return time.monotonic() - since > _PATIENCE_S


class FolderObjects(Objects):
    """obstore renames a finished file into place, but syncs nothing."""

    def __init__(self, root: Path) -> None:
        super().__init__(LocalStore(root))
        self._root = root

    async def settle(self, key: str) -> None:
        def sync() -> None:
            for path in (Path(key), *Path(key).parents):
                sync_path(self._root / path)

        await self._insist(lambda: blocking(sync), may_be_absent=False)

    async def sweep(self, folder: str) -> None:
        def remove() -> None:
            # obstore's name for a write in progress, which a crash leaves behind.
            for unfinished in (self._root / folder).glob("*#*"):
                unfinished.unlink(missing_ok=True)
            with suppress(OSError):  # Stops at the first that is not empty.
                for path in (Path(folder), *Path(folder).parents[:-1]):
                    with suppress(FileNotFoundError):
                        (self._root / path).rmdir()

        await self._insist(lambda: blocking(remove), may_be_absent=False)

    async def _flush(self, key: str) -> None:
        await blocking(sync_path, self._root / key)


def _failure(error: Exception) -> Failed:
    if _FULL.search(str(error)):
        return Failed(Cause.STORE_FULL, f"the object store is full: {_reason(error)}")
    kind = Failed if _REFUSED.search(str(error)) else _Hiccup
    return kind(Cause.STORE_UNREACHABLE, f"cannot use the object store: {_reason(error)}")


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    found = (pattern.search(str(error)) for pattern in _REASONS)
    return next((match[1].strip() for match in found if match), type(error).__name__)
