"""A connection to one Sandlot, and the calls that concern no single sandbox."""

from collections.abc import Generator, Mapping
from datetime import date
from functools import lru_cache
from typing import Self, Unpack

from sandlot._http.transport import BlockingTransport
from sandlot.aio.client import DEFAULT_RETRY_S, AsyncClient
from sandlot.connection import Connection, find_connection
from sandlot.options import EventFilter, OnProgress, SandboxFilter
from sandlot.sync.driving import drive, drive_each
from sandlot.sync.secrets import Secrets
from sandlot.sync.templates import Templates
from sandlot.sync.webhooks import Webhooks
from sandlot_shared.wire import (
    CloudEvent,
    Operation,
    Page,
    RegionInfo,
    SandboxInfo,
    SnapshotInfo,
    Usage,
)


class _BlockingTwin(AsyncClient):
    _transport = BlockingTransport


class Client:
    """Finds its address and key by itself unless given them. Threads may share it.

    A call that meets a broken connection or a 503 is repeated for up to `retry_s`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_s: float = DEFAULT_RETRY_S,
    ) -> None:
        self._twin = _BlockingTwin(url, api_key, retry_s=retry_s)
        self.secrets = Secrets(self._twin.secrets)
        self.templates = Templates(self._twin.templates)
        self.webhooks = Webhooks(self._twin.webhooks)

    @staticmethod
    def default() -> "Client":
        """The client of calls that name none. It is shared, so that connections are reused."""
        return _shared_client(find_connection())

    @property
    def url(self) -> str:
        return self._twin.url

    def sandboxes(
        self, *, limit: int | None = None, **filters: Unpack[SandboxFilter]
    ) -> list[SandboxInfo]:
        """Every match, or the first `limit`, newest first."""
        return drive(self._twin.sandboxes(limit=limit, **filters))

    def delete_sandboxes(
        self, *, metadata: Mapping[str, str], wait: bool = True
    ) -> list[Operation]:
        """Deletes every sandbox that has all of this metadata, queued ones too."""
        return drive(self._twin.delete_sandboxes(metadata=metadata, wait=wait))

    def snapshots(
        self, *, sandbox_id: str | None = None, name: str | None = None, limit: int | None = None
    ) -> list[SnapshotInfo]:
        """Every match, or the first `limit`, newest first."""
        return drive(self._twin.snapshots(sandbox_id=sandbox_id, name=name, limit=limit))

    def snapshot(self, reference: str) -> SnapshotInfo:
        """By id, by name, or by a unique prefix of an id."""
        return drive(self._twin.snapshot(reference))

    def delete_snapshot(self, snapshot: SnapshotInfo | str, *, wait: bool = True) -> Operation:
        """Sandboxes that were made from it are not affected."""
        return drive(self._twin.delete_snapshot(snapshot, wait=wait))

    def copy_snapshot(
        self, snapshot: SnapshotInfo | str, region: str, *, name: str | None = None
    ) -> SnapshotInfo:
        """The copy is that region's, and so are the sandboxes that are made from it."""
        return drive(self._twin.copy_snapshot(snapshot, region, name=name))

    def regions(self) -> list[RegionInfo]:
        return drive(self._twin.regions())

    def operations(self, *, kind: str | None = None, limit: int | None = None) -> list[Operation]:
        """Every match, or the first `limit`, newest first."""
        return drive(self._twin.operations(kind=kind, limit=limit))

    def operation(self, operation_id: str, *, wait_s: float = 0) -> Operation:
        """The operation once it has ended, in whatever way, or as it is after `wait_s`."""
        return drive(self._twin.operation(operation_id, wait_s=wait_s))

    def wait(
        self, operation: Operation | str, *, on_progress: OnProgress | None = None
    ) -> Operation:
        """Waits for the end, and raises `OperationFailedError` unless that is a success."""
        return drive(self._twin.wait(operation, on_progress=on_progress))

    def event_page(
        self, *, limit: int | None = None, **filters: Unpack[EventFilter]
    ) -> Page[CloudEvent]:
        return drive(self._twin.event_page(limit=limit, **filters))

    def events(
        self, *, follow: bool = False, **filters: Unpack[EventFilter]
    ) -> Generator[CloudEvent, None, None]:
        """The history, oldest first. With `follow` it goes on with live events and never ends."""
        return drive_each(self._twin.events(follow=follow, **filters))

    def event_cursor(self) -> str:
        """The end of the history so far, from which to follow only what is new."""
        return drive(self._twin.event_cursor())

    def usage(self, since: date | str | None = None, until: date | str | None = None) -> Usage:
        """By default, this month's so far. A time without a zone is in UTC."""
        return drive(self._twin.usage(since, until))

    def close(self) -> None:
        drive(self._twin.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@lru_cache(maxsize=8)
def _shared_client(connection: Connection) -> Client:
    return Client(connection.url, connection.api_key)
