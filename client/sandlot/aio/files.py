"""Files in a sandbox, where a relative path starts at the user's home, or in a volume."""

import builtins
import io
import os
import stat
import tempfile
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import IO, Any, Self
from urllib.parse import unquote_to_bytes

from sandlot import _archives
from sandlot._http.call import Call
from sandlot._http.event_stream import EventStream
from sandlot._http.session import Session, decode
from sandlot._local_files import LocalPath, is_replaceable, replacing
from sandlot.errors import invalid_request
from sandlot.options import OnProgress
from sandlot_shared.protocol.wire import FileChange, FileInfo, FileWritten, Page, TransferProgress

_CHUNK_BYTES = 1024 * 1024


class AsyncFiles:
    """A sandbox's files. As in `os`, bytes of a name that are not UTF-8 become lone surrogates.

    With `service`, a call is about the files of that Compose service's container.
    """

    def __init__(self, session: Session, owner_path: str) -> None:
        self._session = session
        self._owner_path = owner_path

    async def read(
        self, path: str, *, user: str | None = None, service: str | None = None
    ) -> bytes:
        return await self._session.send(self._call("GET", "files", path, user, service))

    async def read_text(
        self,
        path: str,
        *,
        encoding: str = "utf-8",
        user: str | None = None,
        service: str | None = None,
    ) -> str:
        return (await self.read(path, user=user, service=service)).decode(encoding)

    async def write(
        self,
        path: str,
        data: str | bytes | IO[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Makes missing parents. An open file is streamed from its present position."""
        call = self._call("PUT", "files", path, user, service, mode=_octal(mode))
        if isinstance(data, str):
            data = data.encode()
        if isinstance(data, bytes) and len(data) <= _CHUNK_BYTES:
            return await self._session.fetch(replace(call, body=data), FileWritten)
        source = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
        return await self._upload(call, source, on_progress)

    async def upload(
        self,
        local: LocalPath,
        path: str,
        *,
        mode: int | None = None,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Streams a local file in, with its own permission bits unless `mode` is given."""
        with open(local, "rb") as source:
            status = os.fstat(source.fileno())
            if mode is None and stat.S_ISREG(status.st_mode):
                mode = status.st_mode & 0o777
            return await self.write(
                path, source, mode=mode, user=user, service=service, on_progress=on_progress
            )

    async def download(
        self,
        path: str,
        local: LocalPath | IO[bytes],
        *,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> int:
        """Streams a file out and returns its size. A local path changes only on success."""
        call = self._call("GET", "files", path, user, service)
        if not isinstance(local, str | os.PathLike):
            return await self._download(call, local, on_progress, can_restart=False)
        whole = is_replaceable(local)
        with replacing(local) if whole else open(local, "ab") as target:
            return await self._download(call, target, on_progress, can_restart=whole)

    async def upload_folder(
        self,
        local: LocalPath,
        path: str,
        *,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Copies what is in `local` into `path`, with modes, times and symlinks."""
        with tempfile.TemporaryFile() as archive:
            await self._session.transport.offload(partial(_archives.pack, local, archive))
            archive.seek(0)
            return await self._upload(
                self._call("PUT", "archive", path, user, service), archive, on_progress
            )

    async def download_folder(
        self,
        path: str,
        local: LocalPath,
        *,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Copies what is in `path` into `local`, once all has arrived, and never outside it."""
        with tempfile.TemporaryFile() as archive:
            call = self._call("GET", "archive", path, user, service)
            await self._download(call, archive, on_progress, can_restart=True)
            archive.seek(0)
            await self._session.transport.offload(partial(_archives.unpack, archive, local))

    async def remove(
        self,
        path: str,
        *,
        recursive: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> None:
        call = self._call("DELETE", "files", path, user, service, recursive=_flag(recursive))
        await self._session.send(call)

    async def stat(
        self, path: str, *, user: str | None = None, service: str | None = None
    ) -> FileInfo:
        """Does not follow a symlink."""
        return await self._info(self._call("GET", "files/stat", path, user, service))

    async def list(
        self,
        path: str = ".",
        *,
        depth: int = 1,
        user: str | None = None,
        service: str | None = None,
    ) -> builtins.list[FileInfo]:
        found: builtins.list[FileInfo] = []
        cursor = None
        while True:
            options = {"depth": depth, "limit": 10_000, "cursor": cursor}
            call = self._call("GET", "files/list", path, user, service, **options)
            page = await self._session.fetch(call, Page[FileInfo])
            found += map(_with_raw_path, page.items)
            if (cursor := page.next_cursor) is None:
                return found

    async def mkdir(
        self,
        path: str,
        *,
        mode: int | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> FileInfo:
        """Also creates missing parents. An existing folder is not an error."""
        return await self._info(
            self._call("POST", "files/mkdir", path, user, service, mode=_octal(mode))
        )

    async def move(
        self, path: str, to: str, *, user: str | None = None, service: str | None = None
    ) -> FileInfo:
        return await self._info(self._call("POST", "files/move", path, user, service, to=_raw(to)))

    async def chmod(
        self, path: str, mode: int, *, user: str | None = None, service: str | None = None
    ) -> FileInfo:
        return await self._info(
            self._call("POST", "files/chmod", path, user, service, mode=_octal(mode))
        )

    def watch(
        self,
        path: str = ".",
        *,
        recursive: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> "AsyncWatch":
        """Every change from the start of its `async with` block on is seen."""
        call = self._call("GET", "files/events", path, user, service, recursive=_flag(recursive))
        return AsyncWatch(EventStream(self._session, call))

    async def _info(self, call: Call) -> FileInfo:
        return _with_raw_path(await self._session.fetch(call, FileInfo))

    async def _upload(
        self, call: Call, source: IO[bytes], on_progress: OnProgress | None
    ) -> FileWritten:
        return decode(await send_stream(self._session, call, source, on_progress), FileWritten)

    async def _download(
        self, call: Call, target: IO[bytes], on_progress: OnProgress | None, *, can_restart: bool
    ) -> int:
        size_bytes = 0

        async def store(chunk: bytes) -> None:
            nonlocal size_bytes
            size_bytes += len(chunk)
            await self._session.transport.offload(partial(target.write, chunk))
            if on_progress:
                on_progress(TransferProgress("download", size_bytes, 0))

        async def attempt() -> None:
            nonlocal size_bytes
            if size_bytes:
                size_bytes = target.seek(0)
                target.truncate()
            await self._session.drain(await self._session.open(call), store)

        await self._session.retry_window().retry(attempt, lambda: can_restart or size_bytes == 0)
        return size_bytes

    def _call(
        self, method: str, route: str, path: str, user: str | None, service: str | None, **more: Any
    ) -> Call:
        query = {"path": _raw(path), "user": user, "service": service, **more}
        headers = {"Content-Type": "application/octet-stream"} if method == "PUT" else {}
        return Call(method, f"{self._owner_path}/{route}", query, headers, may_wake=True)


class AsyncWatch:
    """Ends when the folder is removed, or the sandbox suspended or lost."""

    def __init__(self, events: EventStream) -> None:
        self._events = events
        self._has_started = False

    async def __aenter__(self) -> Self:
        if not self._has_started:
            await self._events.next()
            self._has_started = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._events.close()

    async def __aiter__(self) -> AsyncGenerator[FileChange, None]:
        async with self:
            while (event := await self._events.next()).event != "ended":
                if event.event == "started":
                    # The stream has reconnected, so changes may have been missed.
                    yield FileChange("overflowed", "")
                elif event.event == "change":
                    change = decode(event.data, FileChange)
                    change.path = _from_raw(change.raw_path) or change.path
                    yield change


async def send_stream(
    session: Session, call: Call, source: IO[bytes], on_progress: OnProgress | None
) -> bytes:
    start = source.tell() if source.seekable() else None
    total_bytes = 0 if start is None or not on_progress else source.seek(0, os.SEEK_END) - start
    done_bytes, untouched = 0, True

    def read_chunk() -> bytes:
        nonlocal done_bytes, untouched
        untouched = False
        done_bytes += len(chunk := source.read(_CHUNK_BYTES))
        if on_progress:
            on_progress(TransferProgress("upload", done_bytes, total_bytes))
        return chunk

    async def attempt() -> bytes:
        nonlocal done_bytes
        if start is not None:
            done_bytes = source.seek(start) - start
        return await session.send_once(replace(call, body=read_chunk))

    # A partly read pipe cannot be retried: the server would store only the rest, and succeed.
    return await session.retry_window().retry(attempt, lambda: start is not None or untouched)


def _raw(path: str) -> bytes:
    try:
        return path.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise invalid_request(f"{path[:80]!a} cannot be a path") from None


def _from_raw(raw_path: str | None) -> str:
    return unquote_to_bytes(raw_path or "").decode(errors="surrogateescape")


def _with_raw_path(info: FileInfo) -> FileInfo:
    if info.raw_path:
        info.path = _from_raw(info.raw_path)
        info.name = info.path.rpartition("/")[2]
    return info


def _octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:o}"


def _flag(value: bool) -> str | None:
    return "true" if value else None
