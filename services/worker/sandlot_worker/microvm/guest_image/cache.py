"""A cache of build results: folders that are built once, appear whole, and can be shared."""

import fcntl
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandlot_shared.runtime.files import restrict, sync_path

_DIGEST = "digest"
_LOCK = ".lock"
_UNFINISHED = ".building"
# Long enough that going back to the previous release does not mean another download.
_KEEP_UNUSED_S = 7 * 24 * 3600

# These stay open. The shared lock on each keeps its entry from being pruned while this process
# lives.
_held: dict[Path, int] = {}
# Keeps two threads from both closing the descriptor that they replace.
_replacing = threading.Lock()


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        # Whoever can write here chooses what every guest boots.
        for each in (folder.parent, folder):
            restrict(each, 0o755)

    def entry(self, name: str, recipe: str, build: Callable[[Path], None]) -> Path:
        """Returns the recipe's folder. `build` is called to fill it only if it is not cached."""
        path = self._path(name, recipe)
        if not _hold(path):
            self._prune()
            # Each entry has its own lock, so a long build keeps no other entry waiting.
            with _locked(path, fcntl.LOCK_EX):
                if not _hold(path):
                    _build(path, build)
                    _hold(path)
        return path

    def find(self, name: str, recipe: str) -> Path | None:
        """Returns the recipe's folder if it is cached. Never waits for a build."""
        path = self._path(name, recipe)
        return path if _hold(path) else None

    def _path(self, name: str, recipe: str) -> Path:
        return self._folder / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"

    def _prune(self) -> None:
        for path in self._folder.glob(f"*{_UNFINISHED}"):
            with suppress(BlockingIOError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(path, ignore_errors=True)
        for marker in self._folder.glob(f"*/{_DIGEST}"):
            with (
                suppress(BlockingIOError, FileNotFoundError),
                _locked(marker.parent, fcntl.LOCK_EX | fcntl.LOCK_NB),
                marker.open() as file,
            ):
                if time.time() - marker.stat().st_mtime > _KEEP_UNUSED_S:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Renamed first, so that a crash cannot leave half an entry under its name.
                    shutil.rmtree(marker.parent.rename(marker.parent.with_suffix(_UNFINISHED)))


@contextmanager
def _locked(entry: Path, operation: int) -> Iterator[None]:
    """Held while an entry is built or removed. The file stays, since another may wait on it."""
    with entry.with_suffix(_LOCK).open("a") as lock:
        fcntl.flock(lock, operation)
        yield


def digest_of(entry: Path) -> str:
    """The digest of the files at the top of an entry, taken when it was built."""
    return (entry / _DIGEST).read_text()


def _hold(entry: Path) -> bool:
    """Marks the entry as in use. Returns False if it does not exist."""
    with _replacing:
        if entry in _held and os.fstat(_held[entry]).st_nlink:
            return True
    marker = entry / _DIGEST
    try:
        descriptor = os.open(marker, os.O_RDONLY)
    except FileNotFoundError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    # The entry may have been pruned while this waited for the lock.
    if os.fstat(descriptor).st_nlink == 0:
        os.close(descriptor)
        return False
    os.utime(descriptor)
    with _replacing:
        if entry in _held:
            os.close(_held[entry])
        _held[entry] = descriptor
    return True


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    unfinished = entry.with_suffix(_UNFINISHED)
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    try:
        build(unfinished)
        digest = hashlib.sha256()
        for path in sorted(path for path in unfinished.iterdir() if path.is_file()):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        (unfinished / _DIGEST).write_text(digest.hexdigest())
        for path in (unfinished, *unfinished.rglob("*")):
            if not path.is_symlink() and (path.is_file() or path.is_dir()):
                sync_path(path)
        unfinished.rename(entry)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
