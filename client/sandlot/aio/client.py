"""A connection to one Sandlot, and the calls that concern no single sandbox."""

import inspect
import time
import warnings
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import ClassVar, Self, Unpack

from sandlot._http import paging
from sandlot._http.call import OPERATIONS, SANDBOXES, SNAPSHOTS, Call, check_options, path_of, post
from sandlot._http.event_stream import EventStream
from sandlot._http.session import Session, decode
from sandlot._http.transport import AsyncioTransport, Transport
from sandlot.aio.keys import AsyncKeys
from sandlot.aio.secrets import AsyncSecrets
from sandlot.aio.templates import AsyncTemplates
from sandlot.aio.volumes import AsyncVolumes
from sandlot.aio.webhooks import AsyncWebhooks
from sandlot.connection import Connection, find_connection
from sandlot.errors import OperationFailedError, RegionUnreachableWarning, invalid_request
from sandlot.options import EventFilter, OnProgress, OperationFilter, SandboxFilter
from sandlot_shared.protocol.wire import (
    CloudEvent,
    Cursor,
    Operation,
    Page,
    RegionInfo,
    SandboxInfo,
    SnapshotInfo,
    Usage,
)

DEFAULT_RETRY_S = 30.0
# Under the 60 s after which common proxies cut a silent request.
LONG_POLL_S = 50.0
# The server reports on a transfer once it has lasted a second.
_PROGRESS_AFTER_S = 1.0
_PROGRESS_EVERY_S = 0.5


class AsyncClient:
    """Finds its address and key by itself unless given them.

    A call that meets a broken connection or a 503 is repeated for up to `retry_s`. With several
    addresses in `url` it goes on to the next, and lists of sandboxes and events span all regions.
    """

    _transport: ClassVar[type[Transport]] = AsyncioTransport

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        api_key: str | None = None,
        *,
        retry_s: float = DEFAULT_RETRY_S,
    ) -> None:
        self._session = Session(find_connection(url, api_key), self._transport, retry_s)
        self.secrets = AsyncSecrets(self._session)
        self.templates = AsyncTemplates(self)
        self.volumes = AsyncVolumes(self)
        self.keys = AsyncKeys(self._session)
        self.webhooks = AsyncWebhooks(self._session)

    @staticmethod
    def default() -> "AsyncClient":
        """The client for calls that are given none. It is shared, so connections are reused."""
        return _shared_client(find_connection())

    @property
    def url(self) -> str:
        return self._session.url

    async def sandboxes(
        self, *, limit: int | None = None, **filters: Unpack[SandboxFilter]
    ) -> list[SandboxInfo]:
        """Every match, or the first `limit`, newest first."""
        check_options(filters, SandboxFilter.__optional_keys__)
        query = {
            **filters,
            "metadata": _pairs(filters.get("metadata") or {}),
            "include_deleted": "true" if filters.get("include_deleted") else None,
        }
        call = Call("GET", SANDBOXES, self._spanning(query, unless=("name",)))
        return await paging.first(self._session, limit, call, Page[SandboxInfo])

    async def delete_sandboxes(
        self, *, metadata: Mapping[str, str], wait: bool = True
    ) -> list[Operation]:
        """Deletes every sandbox that has all of this metadata, queued ones too."""
        if not metadata:
            raise invalid_request("metadata must hold at least one key")
        if self._session.has_fallbacks:
            operations = [
                await self._operate(Call("DELETE", path_of(SANDBOXES, each.id)), wait=False)
                for each in await self.sandboxes(metadata=dict(metadata))
            ]
        else:
            query = {"metadata": _pairs(metadata)}
            call = Call("DELETE", SANDBOXES, query, wait_s=LONG_POLL_S if wait else 0)
            operations = await paging.first(self._session, None, call, Page[Operation])
        return [await self.wait(operation) for operation in operations] if wait else operations

    async def snapshots(
        self, *, sandbox_id: str | None = None, name: str | None = None, limit: int | None = None
    ) -> list[SnapshotInfo]:
        """Every match, or the first `limit`, newest first."""
        call = Call("GET", SNAPSHOTS, {"sandbox_id": sandbox_id, "name": name})
        return await paging.first(self._session, limit, call, Page[SnapshotInfo])

    async def snapshot(self, reference: str) -> SnapshotInfo:
        """By id, by name, or by a unique prefix of an id."""
        return await self._session.fetch(Call("GET", path_of(SNAPSHOTS, reference)), SnapshotInfo)

    async def delete_snapshot(
        self, snapshot: SnapshotInfo | str, *, wait: bool = True
    ) -> Operation:
        """Sandboxes that were made from it are not affected."""
        return await self._operate(Call("DELETE", path_of(SNAPSHOTS, reference_of(snapshot))), wait)

    async def copy_snapshot(
        self, snapshot: SnapshotInfo | str, region: str, *, name: str | None = None
    ) -> SnapshotInfo:
        """Copies a snapshot to another region. Sandboxes made from the copy run there."""
        path = f"{path_of(SNAPSHOTS, reference_of(snapshot))}/copy"
        operation = await self._operate(post(path, {"region": region, "name": name}), wait=True)
        return await self.snapshot((operation.result or {})["snapshot_id"])

    async def regions(self) -> list[RegionInfo]:
        return (await self._session.fetch(Call("GET", "/v1/regions"), Page[RegionInfo])).items

    async def operations(
        self, *, limit: int | None = None, **filters: Unpack[OperationFilter]
    ) -> list[Operation]:
        """Every match, or the first `limit`, newest first."""
        check_options(filters, OperationFilter.__optional_keys__)
        call = Call("GET", OPERATIONS, filters)
        return await paging.first(self._session, limit, call, Page[Operation])

    async def operation(self, operation_id: str, *, wait_s: float = 0) -> Operation:
        """The operation once it has ended, in whatever way, or as it is after `wait_s`."""
        path = path_of(OPERATIONS, operation_id)
        deadline = time.monotonic() + wait_s
        while True:
            poll_s = round(min(max(deadline - time.monotonic(), 0), LONG_POLL_S), 3)
            operation = await self._session.fetch(Call("GET", path, wait_s=poll_s), Operation)
            if _has_ended(operation) or time.monotonic() >= deadline:
                return operation

    async def wait(
        self, operation: Operation | str, *, on_progress: OnProgress | None = None
    ) -> Operation:
        """Waits for the operation to end, and raises `OperationFailedError` unless it succeeded."""
        poll_s = _PROGRESS_EVERY_S if on_progress else float("inf")
        if isinstance(operation, str):
            operation = await self.operation(operation, wait_s=poll_s)
        while not _has_ended(operation):
            progress = operation.progress
            if on_progress and progress and inspect.isawaitable(pending := on_progress(progress)):
                await pending
            operation = await self.operation(operation.id, wait_s=poll_s)
        if operation.state != "succeeded":
            raise OperationFailedError(operation)
        return operation

    async def cancel(self, operation: Operation | str) -> Operation:
        """Cancels a queued operation or a running build or batch. It is safe to repeat.

        Any other operation raises `ConflictError`. Canceling a create deletes its sandbox.
        """
        return await self._cancel(operation)

    async def event_page(
        self, *, limit: int | None = None, **filters: Unpack[EventFilter]
    ) -> Page[CloudEvent]:
        call = Call("GET", "/v1/events", {**self._event_query(filters), "limit": limit})
        return await self._session.fetch(call, Page[CloudEvent])

    def events(
        self, *, follow: bool = False, **filters: Unpack[EventFilter]
    ) -> AsyncGenerator[CloudEvent, None]:
        """The history, oldest first. With `follow` it goes on with live events and never ends."""
        call = Call("GET", "/v1/events", self._event_query(filters))
        if follow:
            return self._follow(call)
        return paging.items(self._session, call, Page[CloudEvent])

    async def event_cursor(self) -> str:
        """The end of the history so far, from which to follow only what is new."""
        call = Call("GET", "/v1/events/cursor", self._spanning({}))
        return (await self._session.fetch(call, Cursor)).cursor

    async def usage(
        self,
        since: date | str | None = None,
        until: date | str | None = None,
        *,
        by: str | None = None,
        regions: str | None = None,
    ) -> Usage:
        """What the tenant has used, by default this month. A time without a zone is in UTC.

        With `by`, which is "sandbox" or "metadata.KEY", the answer also has all the `parts`.
        It adds up all regions, or those of `regions`, as in "eu,us", and warns of a silent one.
        """
        query: dict[str, object] = {"since": since and str(since), "until": until and str(until)}
        query["regions"] = regions
        if by is not None:
            query |= {"by": by, "limit": 1000}
        total = await self._session.fetch(Call("GET", "/v1/usage", query), Usage)
        while total.next_cursor:
            call = Call("GET", "/v1/usage", query | {"cursor": total.next_cursor})
            page = await self._session.fetch(call, Usage)
            total.parts += page.parts
            total.next_cursor = page.next_cursor
            total.unreachable_regions = sorted(
                {*total.unreachable_regions, *page.unreachable_regions}
            )
        for region in total.unreachable_regions:
            warnings.warn(RegionUnreachableWarning(region), stacklevel=2)
        return total

    async def close(self) -> None:
        await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _spanning(self, query: dict[str, object], unless: Sequence[str] = ()) -> dict[str, object]:
        """A client that fails over makes sandboxes in any region, so it looks in all."""
        if self._session.has_fallbacks and not any(query.get(e) for e in ("regions", *unless)):
            return query | {"regions": "all"}
        return query

    def _event_query(self, filters: EventFilter) -> dict[str, object]:
        check_options(filters, EventFilter.__optional_keys__)
        query = {**filters, "metadata": _pairs(filters.get("metadata") or {})}
        return self._spanning(query, unless=("sandbox_id", "target_id", "operation_id"))

    async def _operate(
        self, call: Call, wait: bool, on_progress: OnProgress | None = None
    ) -> Operation:
        operation = await self._submit(call, wait, on_progress is not None)
        return await self.wait(operation, on_progress=on_progress) if wait else operation

    async def _submit(self, call: Call, wait: bool, shows_progress: bool) -> Operation:
        """Sends the request as a long poll, so that a quick operation needs no second request."""
        wait_s = _PROGRESS_AFTER_S if shows_progress else LONG_POLL_S
        return await self._session.fetch(replace(call, wait_s=wait_s if wait else 0), Operation)

    async def _cancel(self, operation: Operation | str, *, brief: bool = False) -> Operation:
        call = post(f"{path_of(OPERATIONS, reference_of(operation))}/cancel")
        return await self._session.fetch(call, Operation, brief=brief)

    async def _follow(self, call: Call) -> AsyncGenerator[CloudEvent, None]:
        stream = EventStream(self._session, call)
        try:
            while True:
                if (sent := await stream.next()).event == "region":
                    if not (region := decode(sent.data, RegionInfo)).reachable:
                        warnings.warn(RegionUnreachableWarning(region.name), stacklevel=1)
                    continue
                event = decode(sent.data, CloudEvent)
                # From here on, Last-Event-ID alone says where to resume.
                stream.call = replace(call, query={**call.query, "cursor": None})
                yield event
        finally:
            await stream.close()


@lru_cache(maxsize=8)
def _shared_client(connection: Connection) -> AsyncClient:
    return AsyncClient(connection.urls, connection.api_key)


def reference_of(resource: SnapshotInfo | Operation | str) -> str:
    return resource if isinstance(resource, str) else resource.id


def _has_ended(operation: Operation) -> bool:
    return operation.state not in ("queued", "running")


def _pairs(metadata: Mapping[str, str]) -> list[str]:
    if ambiguous := [key for key in metadata if "=" in key]:
        raise invalid_request(f"cannot filter by the key {ambiguous[0]!r}, since it holds '='")
    return [f"{key}={value}" for key, value in metadata.items()]
