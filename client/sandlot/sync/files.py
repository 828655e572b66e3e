"""Files in a sandbox, where a relative path starts at the user's home, or in a volume."""

import builtins
from collections.abc import Generator
from typing import IO, Self

from sandlot._local_files import LocalPath
from sandlot.aio.files import AsyncFiles, AsyncWatch
from sandlot.options import OnProgress
from sandlot.sync.run_sync import iterate_sync, run_sync
from sandlot_shared.protocol.wire import FileChange, FileInfo, FileWritten


class Files:
    """A sandbox's files. As in `os`, bytes of a name that are not UTF-8 become lone surrogates.

    With `service`, a call is about the files of that Compose service's container.
    """

    def __init__(self, aio: AsyncFiles) -> None:
        self._aio = aio

    def read(self, path: str, *, user: str | None = None, service: str | None = None) -> bytes:
        return run_sync(self._aio.read(path, user=user, service=service))

    def read_text(
        self,
        path: str,
        *,
        encoding: str = "utf-8",
        user: str | None = None,
        service: str | None = None,
    ) -> str:
        return run_sync(self._aio.read_text(path, encoding=encoding, user=user, service=service))

    def write(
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
        return run_sync(
            self._aio.write(
                path, data, mode=mode, user=user, service=service, on_progress=on_progress
            )
        )

    def upload(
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
        return run_sync(
            self._aio.upload(
                local, path, mode=mode, user=user, service=service, on_progress=on_progress
            )
        )

    def download(
        self,
        path: str,
        local: LocalPath | IO[bytes],
        *,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> int:
        """Streams a file out and returns its size. A local path changes only on success."""
        return run_sync(
            self._aio.download(path, local, user=user, service=service, on_progress=on_progress)
        )

    def upload_folder(
        self,
        local: LocalPath,
        path: str,
        *,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> FileWritten:
        """Copies what is in `local` into `path`, with modes, times and symlinks."""
        return run_sync(
            self._aio.upload_folder(
                local, path, user=user, service=service, on_progress=on_progress
            )
        )

    def download_folder(
        self,
        path: str,
        local: LocalPath,
        *,
        user: str | None = None,
        service: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        """Copies what is in `path` into `local`, once all has arrived, and never outside it."""
        run_sync(
            self._aio.download_folder(
                path, local, user=user, service=service, on_progress=on_progress
            )
        )

    def remove(
        self,
        path: str,
        *,
        recursive: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> None:
        run_sync(self._aio.remove(path, recursive=recursive, user=user, service=service))

    def stat(self, path: str, *, user: str | None = None, service: str | None = None) -> FileInfo:
        """Does not follow a symlink."""
        return run_sync(self._aio.stat(path, user=user, service=service))

    def list(
        self,
        path: str = ".",
        *,
        depth: int = 1,
        user: str | None = None,
        service: str | None = None,
    ) -> builtins.list[FileInfo]:
        return run_sync(self._aio.list(path, depth=depth, user=user, service=service))

    def mkdir(
        self,
        path: str,
        *,
        mode: int | None = None,
        user: str | None = None,
        service: str | None = None,
    ) -> FileInfo:
        """Also creates missing parents. An existing folder is not an error."""
        return run_sync(self._aio.mkdir(path, mode=mode, user=user, service=service))

    def move(
        self, path: str, to: str, *, user: str | None = None, service: str | None = None
    ) -> FileInfo:
        return run_sync(self._aio.move(path, to, user=user, service=service))

    def chmod(
        self, path: str, mode: int, *, user: str | None = None, service: str | None = None
    ) -> FileInfo:
        return run_sync(self._aio.chmod(path, mode, user=user, service=service))

    def watch(
        self,
        path: str = ".",
        *,
        recursive: bool = False,
        user: str | None = None,
        service: str | None = None,
    ) -> "Watch":
        """Every change from the start of its `with` block on is seen."""
        return Watch(self._aio.watch(path, recursive=recursive, user=user, service=service))


class Watch:
    """Ends when the folder is removed, or the sandbox suspended or lost."""

    def __init__(self, aio: AsyncWatch) -> None:
        self._aio = aio

    def __enter__(self) -> Self:
        run_sync(self._aio.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        run_sync(self._aio.__aexit__())

    def __iter__(self) -> Generator[FileChange, None, None]:
        return iterate_sync(aiter(self._aio))
