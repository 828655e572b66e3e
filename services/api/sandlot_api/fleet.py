"""What the api remembers of the workers, so that a create need not read them."""

import time

from sandlot_shared.errors import Code, Refusal
from sandlot_shared.events import Spec
from sandlot_shared.placement import Worker, never_fits
from sandlot_shared.store import Store, workers

_REMEMBERED_S = 10


class Fleet:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._workers: list[Worker] = []
        self._read_at = 0.0

    async def read(self) -> list[Worker]:
        self._workers, self._read_at = await workers.list_workers(self._store), time.monotonic()
        return self._workers

    async def refuse_unless_fits(self, spec: Spec) -> None:
        """Memory never refuses. What it wrongly lets pass waits in the queue, and times out."""
        is_recent = self._workers and time.monotonic() < self._read_at + _REMEMBERED_S
        if is_recent and not never_fits(spec, self._workers):
            return
        if reason := never_fits(spec, await self.read()):
            raise Refusal(Code.UNSATISFIABLE, reason)
