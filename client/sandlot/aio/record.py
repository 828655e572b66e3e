"""Reads and follows a sandbox's record of commands."""

import warnings
from collections.abc import AsyncGenerator
from datetime import datetime, timedelta

from sandlot._http import paging
from sandlot._http.call import Call
from sandlot._http.session import Session
from sandlot.errors import CommandsDroppedWarning, invalid_request
from sandlot_shared.protocol.wire import (
    MAX_COMMAND_IDS,
    CommandInfo,
    CommandPage,
    OutputFormat,
    SandboxInfo,
)

_POLL_S = 0.5
# An entry shows only once it is committed, which is later than the time that it carries.
_OVERLAP = timedelta(seconds=10)


class RecordReader:
    """Lists the entries without their output, and then fetches those that are new or changed."""

    def __init__(self, session: Session, sandbox_path: str, output: OutputFormat) -> None:
        self._session = session
        self._path = sandbox_path
        self._output = output
        self._seen: dict[str, tuple[object, ...]] = {}
        self._running: set[str] = set()
        self._dropped = 0

    async def read(self, follow: bool, last: int | None) -> AsyncGenerator[CommandInfo, None]:
        if last is not None and last < 0:
            raise invalid_request("last: must be 0 or more")
        since: datetime | None = None
        first_start: datetime | None = None
        while True:
            # The state comes first, so that the last round misses nothing from before the delete.
            is_last_round = not follow or await self._is_deleted()
            listed = await self._list(since)
            if listed:
                since = max(each.changed_at or each.started_at for each in listed) - _OVERLAP
            if last is not None and len(listed) > last:
                first_start = listed[-last - 1].started_at + timedelta(microseconds=1)
            last = None
            ids = [
                each.id
                for each in listed
                if self._is_news(each) and each.started_at >= (first_start or each.started_at)
            ]
            # One that is no longer listed has ended while the caller was busy.
            ids += self._running - {each.id for each in listed}
            for at in range(0, len(ids), MAX_COMMAND_IDS):
                for entry in await self._fetch(ids[at : at + MAX_COMMAND_IDS]):
                    yield entry
            if is_last_round:
                return
            await self._session.transport.sleep(_POLL_S)

    async def _is_deleted(self) -> bool:
        return (await self._session.fetch(Call("GET", self._path), SandboxInfo)).state == "deleted"

    async def _list(self, since: datetime | None) -> list[CommandInfo]:
        query = {"output": "none", "since": since and since.isoformat()}
        page = await self._session.fetch(self._call(**query), CommandPage)
        if page.dropped > self._dropped:
            warnings.warn(CommandsDroppedWarning(page.dropped), stacklevel=1)
            self._dropped = page.dropped
        if page.next_cursor is None:
            return page.items
        rest = self._call(**query, cursor=page.next_cursor)
        return page.items + await paging.first(self._session, None, rest, CommandPage)

    async def _fetch(self, ids: list[str]) -> list[CommandInfo]:
        call = self._call(id=ids, output=self._output)
        found = await paging.first(self._session, None, call, CommandPage)
        news = [each for each in found if self._is_news(each)]
        self._seen |= {each.id: _progress(each) for each in found}
        self._running -= set(ids)
        self._running |= {each.id for each in found if each.outcome is None}
        return news

    def _is_news(self, entry: CommandInfo) -> bool:
        return self._seen.get(entry.id) != _progress(entry)

    def _call(self, **query: object) -> Call:
        return Call("GET", f"{self._path}/commands", {"source": "record", **query})


def _progress(entry: CommandInfo) -> tuple[object, ...]:
    return entry.stdout_bytes, entry.stderr_bytes, entry.outcome, entry.incomplete
