"""The object store, a folder or S3, with its errors turned into causes."""

import asyncio
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import obstore
import tenacity
from obstore import exceptions
from obstore.store import LocalStore, S3Store

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.runtime.disk_space import require_room
from sandlot_shared.runtime.files import sync_path
from sandlot_shared.runtime.retries import log_retry
from sandlot_shared.runtime.settings import SettingsError
from sandlot_snapshotter.concurrency import SCALE, run_in_thread
from sandlot_snapshotter.location import store_location

T = TypeVar("T")

DATABASE_KEY = "database-id"
# A request is given up once it has had this many tries, and the store has failed for this long.
_MIN_ATTEMPTS = 3
_PATIENCE_S = 30
_SILENCE_S = 10
# Sets the timeout of a write's first try. At this rate, all chunks in flight need 4 Mbit/s.
_WRITE_BYTES_PER_S = 64 * 1024 // SCALE
# Longer than any transfer's own deadline.
_NEVER = timedelta(days=1)
_TOP_NAMES = {DATABASE_KEY, "checks", "public", "tenants"}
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


class _TransientError(Failed):
    """Worth another try."""


class _NotFound(Exception):
    pass


def open_object_store(store_url: str | None, data_dir: str) -> "ObjectStore":
    """Opens the store without contacting it, so that the service starts while S3 is down."""
    location = store_location(store_url, data_dir)
    try:
        if isinstance(location, Path):
            _make_private(location)
            return FolderObjectStore(location)
        # The client's read timeout runs while it sends, so it would cut off a slow upload.
        return ObjectStore(
            _bucket(location, timedelta(seconds=_SILENCE_S)), _bucket(location, _NEVER)
        )
    except (OSError, exceptions.BaseError) as error:
        raise SettingsError(f"SANDLOT_STORE_URL: cannot use {location}: {_reason(error)}") from None


def _make_private(root: Path) -> None:
    """Makes the store private. In a shared folder such as /srv, only our subfolders change."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    names = {each.name for each in root.iterdir()} - {"lost+found"}
    for path in [root] if names <= _TOP_NAMES else [root / name for name in names & _TOP_NAMES]:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
            path.chmod(mode & 0o700)


def _bucket(location: str, read_timeout: timedelta) -> S3Store:
    url = urlsplit(location)
    return S3Store(
        url.netloc,
        prefix=url.path.strip("/") or None,
        config={"region": url.query.removeprefix("region=")} if url.query else None,
        client_options={
            "allow_http": _endpoint().startswith("http://"),
            "connect_timeout": timedelta(seconds=4),
            "read_timeout": read_timeout,
            "timeout": _NEVER,
        },
        retry_config={"max_retries": 0},
    )


def _endpoint() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


class ObjectStore:
    """Every method raises `Failed` if the store is full or out of reach."""

    def __init__(self, store: LocalStore | S3Store, uploads: LocalStore | S3Store) -> None:
        self._store = store
        self._uploads = uploads
        self._is_writable = False
        self._failing_since: float | None = None
        self._last_failure = 0.0

    async def get(self, key: str, limit_bytes: int) -> memoryview | None:
        """None if there is no such object. One above the limit comes back empty, unread."""

        async def request() -> memoryview:
            result = await obstore.get_async(self._store, key)
            fits = result.meta["size"] <= limit_bytes
            return memoryview(await result.bytes_async() if fits else b"")

        with suppress(_NotFound):
            return await self._with_retries(request)
        return None

    async def put(self, key: str, data: bytes) -> None:
        """Writes the object, and reads it back to verify it."""
        await self._put(key, data, _PATIENCE_S)

    async def replace(self, key: str, data: bytes) -> None:
        """Like `put`, but even after a power cut the object is the old one or the new one."""
        await self.put(key, data)

    async def check(self, name: str) -> None:
        """A health check: reads, and also writes a test object unless the last write succeeded."""

        async def read() -> None:
            await obstore.get_async(self._store, DATABASE_KEY)

        with suppress(_NotFound):
            await self._with_retries(read, patience_s=0)
        if not self._is_writable:
            await self._put(f"checks/{name}", b"\n", patience_s=0)
            await self.delete(f"checks/{name}")

    async def _put(self, key: str, data: bytes, patience_s: float) -> None:
        timeouts = 0

        async def upload() -> None:
            """A slow link looks like a stalled one, so each timeout doubles the next try's time."""
            nonlocal timeouts
            if timeouts:
                # Probe with a small read, which detects a dead store sooner than the upload.
                with suppress(FileNotFoundError):
                    await obstore.get_async(self._store, DATABASE_KEY)
            try:
                async with asyncio.timeout(
                    (_SILENCE_S + len(data) / _WRITE_BYTES_PER_S) * 2**timeouts
                ):
                    await obstore.put_async(self._uploads, key, data, use_multipart=False)
            except TimeoutError:
                timeouts += 1
                raise

        async def request() -> None:
            self._require_room(len(data))
            await upload()
            await self._flush(key)
            result = await obstore.get_async(self._store, key)
            echo = memoryview(await result.bytes_async())
            # Far faster than comparing a view, which goes item by item.
            if len(echo) != len(data) or not data.startswith(echo):
                raise _TransientError(
                    Cause.SNAPSHOT_DAMAGED, "the object store altered what it was given"
                )

        try:
            await self._with_retries(request, may_be_absent=False, patience_s=patience_s)
        except Failed:
            self._is_writable = False
            raise
        self._is_writable = True

    async def put_if_absent(self, key: str, data: bytes) -> None:
        async def request() -> None:
            with suppress(exceptions.AlreadyExistsError):
                await obstore.put_async(self._store, key, data, mode="create")
            await self._flush(key)

        await self._with_retries(request, may_be_absent=False)
        await self.make_durable(key)

    async def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object in the folder, by name."""

        async def request() -> dict[str, int]:
            return {
                each["path"].rpartition("/")[2]: each["size"]
                async for page in obstore.list(self._store, folder, chunk_size=1000)
                for each in page
            }

        return await self._with_retries(request, may_be_absent=False)

    async def list_keys(self, folder: str) -> list[str]:
        """The keys of all objects below the folder, at any depth."""

        async def request() -> list[str]:
            pages = obstore.list(self._store, folder, chunk_size=1000)
            return [each["path"] async for page in pages for each in page]

        return await self._with_retries(request, may_be_absent=False)

    async def delete(self, key: str) -> None:
        with suppress(_NotFound):
            await self._with_retries(lambda: obstore.delete_async(self._store, key))

    async def delete_tree(self, folder: str) -> None:
        """Deletes all objects below the folder, and returns once a listing finds none."""

        async def delete_some() -> bool:
            async for page in obstore.list(self._store, folder, chunk_size=1000):
                await obstore.delete_async(self._store, [each["path"] for each in page])
                return bool(page)
            return False

        while await self._with_retries(delete_some, may_be_absent=False):
            pass

    async def make_durable(self, key: str) -> None:
        """Makes the object, and the names of the others in its folder, survive a power cut."""

    async def sweep(self, folder: str) -> None:
        """Removes unfinished writes and empty folders. Nothing may still write to the folder."""

    async def _flush(self, key: str) -> None:
        """S3 answers a write only once it is durable."""

    def _require_room(self, size_bytes: int) -> None:
        """S3 needs no check, since it shares no disk with the worker."""

    async def _with_retries(
        self,
        request: Callable[[], Awaitable[T]],
        may_be_absent: bool = True,
        patience_s: float | None = None,
    ) -> T:
        async def attempt() -> T:
            started = time.monotonic()
            try:
                result = await request()
            except (OSError, exceptions.BaseError) as error:
                absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
                if absent and may_be_absent and not _REFUSED.search(str(error)):
                    self._failing_since = None
                    raise _NotFound from None
                if self._failing_since is None or started - self._last_failure > _PATIENCE_S:
                    self._failing_since = started
                self._last_failure = time.monotonic()
                raise _failure(error) from None
            self._failing_since = None
            return result

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            stop=partial(self._should_give_up, _PATIENCE_S if patience_s is None else patience_s),
            wait=tenacity.wait_random_exponential(0.2, max=2),
            before_sleep=log_retry("a request to the object store failed"),
            reraise=True,
        )(attempt)

    def _should_give_up(self, patience_s: float, state: tenacity.RetryCallState) -> bool:
        """Counts from the outage's start, or each job in a queue would wait it out in turn."""
        since = min(state.start_time, self._failing_since or state.start_time)
        return state.attempt_number >= _MIN_ATTEMPTS and time.monotonic() - since > patience_s


class FolderObjectStore(ObjectStore):
    """A store in a local folder. obstore renames files into place but does not fsync, so we do."""

    def __init__(self, root: Path) -> None:
        super().__init__(LocalStore(root), LocalStore(root))
        self._root = root

    async def check(self, name: str) -> None:
        try:
            self._require_room(0)
        except OSError as error:
            raise _failure(error) from None
        await super().check(name)

    async def replace(self, key: str, data: bytes) -> None:
        # `put` renames its file into place before the sync, so it goes to another name first.
        draft = f"{key}.{secrets.token_hex(4)}.new"
        await self.put(draft, data)
        try:
            await run_in_thread(os.replace, self._root / draft, self._root / key)
        except OSError as error:
            raise _failure(error) from None

    async def delete_tree(self, folder: str) -> None:
        """A listing would miss unfinished writes, so this goes through the file system."""

        def remove() -> None:
            if (path := self._root / folder).exists():
                shutil.rmtree(path)
                sync_path(path.parent)

        await self._with_retries(lambda: run_in_thread(remove), may_be_absent=False)

    async def make_durable(self, key: str) -> None:
        def sync() -> None:
            for path in (Path(key), *Path(key).parents):
                sync_path(self._root / path)

        await self._with_retries(lambda: run_in_thread(sync), may_be_absent=False)

    async def sweep(self, folder: str) -> None:
        def remove() -> None:
            # obstore's name for a write in progress, which a crash leaves behind.
            for unfinished in (self._root / folder).glob("*#*"):
                unfinished.unlink(missing_ok=True)
            with suppress(OSError):  # Stops at the first that is not empty.
                for path in (Path(folder), *Path(folder).parents[:-1]):
                    with suppress(FileNotFoundError):
                        (self._root / path).rmdir()

        await self._with_retries(lambda: run_in_thread(remove), may_be_absent=False)

    async def _flush(self, key: str) -> None:
        await run_in_thread(sync_path, self._root / key)

    def _require_room(self, size_bytes: int) -> None:
        require_room(size_bytes, self._root)


def _failure(error: Exception) -> Failed:
    if _FULL.search(str(error)):
        return Failed(Cause.STORE_FULL, f"the object store is full: {_reason(error)}")
    kind = Failed if _REFUSED.search(str(error)) else _TransientError
    return kind(Cause.STORE_UNREACHABLE, f"cannot use the object store: {_reason(error)}")


def _reason(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    found = (pattern.search(str(error)) for pattern in _REASONS)
    return next((match[1].strip() for match in found if match), type(error).__name__)
