"""Files in a sandbox. A relative path starts at the user's home."""

import builtins
from collections.abc import Generator
from typing import IO, Self

from sandlot._local_files import LocalPath
from sandlot.aio.files import AsyncFiles, AsyncWatch
from sandlot.options import OnProgress
from sandlot.sync.driving import drive, drive_each
from sandlot_shared.wire import FileChange, FileInfo, FileWritten


class Files:
    """As in `os`, a byte of a name that is not UTF-8 is a lone surrogate in its string."""

    def __init__(self, twin: AsyncFiles) -> None:
        self._twin = twin

    def read(self, path: str, *, user: str | None = None) -> bytes:
        return drive(self._twin.read(path, user=user))

    def read_text(self, path: str, *, encoding: str = "utf-8", user: str | None = None) -> str:
        return drive(self._twin.read_text(path, encoding=encoding, user=user))

    def write(
        self,
        path: str,
        data: str | bytes | IO[bytes],
        *,
        mode: int | None = None,
        user: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Makes missing parents. An open file is streamed from its present position."""
        return drive(self._twin.write(path, data, mode=mode, user=user, on_progress=on_progress))

    def upload(
        self,
        local: LocalPath,
        path: str,
        *,
        mode: int | None = None,
        user: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Streams a local file in, with its own permission bits unless `mode` is given."""
        return drive(self._twin.upload(local, path, mode=mode, user=user, on_progress=on_progress))

    def download(
        self,
        path: str,
        local: LocalPath | IO[bytes],
        *,
        user: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> int:
        """Streams a file out and returns its size. A local path changes only on success."""
        return drive(self._twin.download(path, local, user=user, on_progress=on_progress))

    def upload_folder(
        self,
        local: LocalPath,
        path: str,
        *,
        user: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Copies what is in `local` into `path`, with modes, times and symlinks."""
        return drive(self._twin.upload_folder(local, path, user=user, on_progress=on_progress))

    def download_folder(
        self,
        path: str,
        local: LocalPath,
        *,
        user: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Copies what is in `path` into `local`, once all has arrived, and never outside it."""
        drive(self._twin.download_folder(path, local, user=user, on_progress=on_progress))

    def remove(self, path: str, *, recursive: bool = False, user: str | None = None) -> None:
        drive(self._twin.remove(path, recursive=recursive, user=user))

    def stat(self, path: str, *, user: str | None = None) -> FileInfo:
        """Of a symlink, the link itself."""
        return drive(self._twin.stat(path, user=user))

    def list(
        self, path: str = ".", *, depth: int = 1, user: str | None = None
    ) -> builtins.list[FileInfo]:
        return drive(self._twin.list(path, depth=depth, user=user))

    def mkdir(self, path: str, *, mode: int | None = None, user: str | None = None) -> FileInfo:
        """With its parents. A folder that is there already is no error."""
        return drive(self._twin.mkdir(path, mode=mode, user=user))

    def move(self, path: str, to: str, *, user: str | None = None) -> FileInfo:
        return drive(self._twin.move(path, to, user=user))

    def chmod(self, path: str, mode: int, *, user: str | None = None) -> FileInfo:
        return drive(self._twin.chmod(path, mode, user=user))

    def watch(
        self, path: str = ".", *, recursive: bool = False, user: str | None = None
    ) -> "Watch":
        """Every change from the start of its `with` block on is seen."""
        return Watch(self._twin.watch(path, recursive=recursive, user=user))


class Watch:
    """Ends when the folder is removed, or the sandbox suspended or lost."""

    def __init__(self, twin: AsyncWatch) -> None:
        self._twin = twin

    def __enter__(self) -> Self:
        drive(self._twin.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        drive(self._twin.__aexit__())

    def __iter__(self) -> Generator[FileChange, None, None]:
        return drive_each(aiter(self._twin))
