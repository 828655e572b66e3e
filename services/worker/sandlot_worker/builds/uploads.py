"""The archives that callers upload for builds. A finished upload survives a worker's restart."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from sandlot_shared.domain.errors import Cause, Code, Failed, RequestError
from sandlot_worker.microvm.host.blocking import in_thread

_SILENCE_S = 120
_MAX_BUILD_S = 24 * 3600


class Uploads:
    def __init__(self, folder: Path, require_space: Callable[[int], None]) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._require_space = require_space
        self._drafts: dict[str, Path] = {}
        self._failures: dict[str, Failed] = {}
        self._progress = defaultdict[str, asyncio.Event](asyncio.Event)

    async def receive(self, sandbox_id: str, pieces: AsyncIterator[object], max_mib: int) -> int:
        """Saves an upload, and returns its size in bytes.

        A retry supersedes an upload in progress, but never replaces a finished one.
        """
        draft = self._drafts[sandbox_id] = self._folder / f"{sandbox_id}.{secrets.token_hex(4)}"
        try:
            with draft.open("xb") as file:
                async for piece in pieces:
                    assert isinstance(piece, bytes)
                    self._require_wanted(sandbox_id, draft)
                    if file.tell() + len(piece) > max_mib * 1024**2:
                        raise Failed(Cause.BUILD_FAILED, f"the upload is over disk_mib, {max_mib}")
                    self._require_space(len(piece))
                    await in_thread(file.write, piece)
                    self._notify(sandbox_id)
                size_bytes = file.tell()
            self._require_wanted(sandbox_id, draft)
            if not (self._folder / sandbox_id).exists():
                draft.rename(self._folder / sandbox_id)
        except Failed as failure:
            raise self._refuse(sandbox_id, failure) from None
        except OSError as error:
            why = f"the worker cannot keep the upload: {error.strerror}"
            raise self._refuse(sandbox_id, Failed(Cause.HOST_DISK_FULL, why)) from None
        finally:
            draft.unlink(missing_ok=True)
        self._notify(sandbox_id)
        return size_bytes

    async def wait_for(self, sandbox_id: str) -> Path:
        """Waits for the upload to finish. Raises `Failed` if it is refused or stalls."""
        try:
            while not (path := self._folder / sandbox_id).exists():
                if failure := self._failures.get(sandbox_id):
                    raise failure
                self._progress[sandbox_id].clear()
                await asyncio.wait_for(self._progress[sandbox_id].wait(), _SILENCE_S)
        except TimeoutError:
            raise Failed(Cause.BUILD_FAILED, f"no upload came for {_SILENCE_S} s") from None
        finally:
            self._progress.pop(sandbox_id, None)
        return path

    def discard(self, sandbox_id: str) -> None:
        self._drafts.pop(sandbox_id, None)
        self._failures.pop(sandbox_id, None)
        (self._folder / sandbox_id).unlink(missing_ok=True)

    def forget_old(self) -> None:
        """Removes the uploads of builds that ended while no worker was running."""
        for path in self._folder.iterdir():
            if path.stat().st_mtime < time.time() - _MAX_BUILD_S:
                path.unlink()

    def _refuse(self, sandbox_id: str, failure: Failed) -> RequestError:
        """Fails the build as well as the upload.

        The api sends an E2B context after it has answered its caller, who would otherwise never see
        the error.
        """
        self._failures[sandbox_id] = failure
        self._notify(sandbox_id)
        is_full = failure.cause == Cause.HOST_DISK_FULL
        return RequestError(Code.DISK_FULL if is_full else Code.TOO_LARGE, failure.message)

    def _require_wanted(self, sandbox_id: str, draft: Path) -> None:
        if self._drafts.get(sandbox_id) != draft:
            raise RequestError(Code.WRONG_STATE, "the build no longer waits for this upload")

    def _notify(self, sandbox_id: str) -> None:
        if progress := self._progress.get(sandbox_id):
            progress.set()
