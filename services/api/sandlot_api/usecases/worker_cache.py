"""Caches the list of workers, so that a create need not read it."""

import time

from sandlot_shared.domain.compatibility import loads
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.domain.events import Capture
from sandlot_shared.domain.placement import Worker, never_fits
from sandlot_shared.domain.sizes import Size
from sandlot_shared.store import Store
from sandlot_shared.store.state import workers

_TTL_S = 10


class WorkerCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._workers: list[Worker] = []
        self._read_at = 0.0

    async def require_fit(self, size: Size, built_in_template: str | None = None) -> None:
        """The cached worker list may be stale, so it is read again before a size is refused."""
        if self._is_recent and not never_fits(size, built_in_template, self._workers):
            return
        if reason := never_fits(size, built_in_template, await self._read()):
            raise RequestError(Code.UNSATISFIABLE, reason)

    async def can_load(self, capture: Capture) -> bool:
        """Whether any worker can restore this memory. With no worker yet, one is assumed to."""
        if self._is_recent and any(loads(capture, each.status) for each in self._workers):
            return True
        known = await self._read()
        return not known or any(loads(capture, each.status) for each in known)

    async def prepared_templates(self) -> set[str]:
        """The built-in templates that some live worker can start without building them."""
        live = [worker for worker in await self._read() if worker.live]
        return {name for worker in live for name in worker.status.prepared_templates}

    @property
    def _is_recent(self) -> bool:
        return bool(self._workers) and time.monotonic() < self._read_at + _TTL_S

    async def _read(self) -> list[Worker]:
        self._workers, self._read_at = await workers.list_workers(self._store), time.monotonic()
        return self._workers
