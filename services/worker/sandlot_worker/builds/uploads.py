"""The archives that callers send for their builds. One outlasts a restart of the worker."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from sandlot_shared.errors import Cause, Code, Failed, Refusal
from sandlot_worker.host.blocking import in_thread

_SILENCE_S = 120
_LONGEST_BUILD_S = 24 * 3600


class Uploads:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._drafts: dict[str, Path] = {}
        self._news = defaultdict[str, asyncio.Event](asyncio.Event)

    async def receive(self, sandbox_id: str, pieces: AsyncIterator[object], most_mib: int) -> int:
        """A retry takes over from an upload under way, and never replaces a finished one."""
        draft = self._drafts[sandbox_id] = self._folder / f"{sandbox_id}.{secrets.token_hex(4)}"
        try:
            with draft.open("xb") as file:
                async for piece in pieces:
                    assert isinstance(piece, bytes)
                    self._require_wanted(sandbox_id, draft)
                    if file.tell() + len(piece) > most_mib * 1024**2:
                        raise Refusal(Code.TOO_LARGE, f"the upload is over disk_mib, {most_mib}")
                    await in_thread(file.write, piece)
                    self._tell(sandbox_id)
                size_bytes = file.tell()
            self._require_wanted(sandbox_id, draft)
            if not (self._folder / sandbox_id).exists():
                draft.rename(self._folder / sandbox_id)
        except OSError as error:
            raise Refusal(Code.DISK_FULL, f"the worker cannot keep it: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)
        self._tell(sandbox_id)
        return size_bytes

    async def wait_for(self, sandbox_id: str) -> Path:
        try:
            while not (path := self._folder / sandbox_id).exists():
                self._news[sandbox_id].clear()
                await asyncio.wait_for(self._news[sandbox_id].wait(), _SILENCE_S)
        except TimeoutError:
            raise Failed(Cause.BUILD_FAILED, f"no upload came for {_SILENCE_S} s") from None
        finally:
            self._news.pop(sandbox_id, None)
        return path

    def discard(self, sandbox_id: str) -> None:
        self._drafts.pop(sandbox_id, None)
        (self._folder / sandbox_id).unlink(missing_ok=True)

    def forget_old(self) -> None:
        """Those whose builds ended while no worker was running."""
        for path in self._folder.iterdir():
            if path.stat().st_mtime < time.time() - _LONGEST_BUILD_S:
                path.unlink()

    def _require_wanted(self, sandbox_id: str, draft: Path) -> None:
        if self._drafts.get(sandbox_id) != draft:
            raise Refusal(Code.WRONG_STATE, "the build no longer waits for this upload")

    def _tell(self, sandbox_id: str) -> None:
        if news := self._news.get(sandbox_id):
            news.set()
