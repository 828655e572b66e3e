"""A connection to one Sandlot, and the calls that concern no single sandbox."""

from collections.abc import Generator, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Self, Unpack

from sandlot._http.transport import BlockingTransport
from sandlot.aio.client import DEFAULT_RETRY_S, AsyncClient
from sandlot.connection import Connection, find_connection
from sandlot.options import EventFilter, OnProgress, OperationFilter, SandboxFilter
from sandlot.sync.keys import Keys
from sandlot.sync.run_sync import iterate_sync, run_sync
from sandlot.sync.secrets import Secrets
from sandlot.sync.templates import Templates
from sandlot.sync.volumes import Volumes
from sandlot.sync.webhooks import Webhooks
from sandlot_shared.protocol.wire import (
    CloudEvent,
    Operation,
    Page,
    RegionInfo,
    SandboxInfo,
    SnapshotInfo,
    Usage,
)


class _BlockingClient(AsyncClient):
    _transport = BlockingTransport


class Client:
    """Finds its address and key by itself unless given them. Threads may share it.

    A call that meets a broken connection or a 503 is repeated for up to `retry_s`. With several
    addresses in `url` it goes on to the next, and lists of sandboxes and events span all regions.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        api_key: str | None = None,
        *,
        retry_s: float = DEFAULT_RETRY_S,
    ) -> None:
        self._aio = _BlockingClient(url, api_key, retry_s=retry_s)
        self.secrets = Secrets(self._aio.secrets)
        self.templates = Templates(self._aio.templates)
        self.volumes = Volumes(self._aio.volumes)
        self.keys = Keys(self._aio.keys)
        self.webhooks = Webhooks(self._aio.webhooks)

    @staticmethod
    def default() -> "Client":
        """The client for calls that are given none. It is shared, so connections are reused."""
        return _shared_client(find_connection())

    @property
    def url(self) -> str:
        return self._aio.url

    def sandboxes(
        self, *, limit: int | None = None, **filters: Unpack[SandboxFilter]
    ) -> list[SandboxInfo]:
        """Every match, or the first `limit`, newest first."""
        return run_sync(self._aio.sandboxes(limit=limit, **filters))

    def delete_sandboxes(
        self, *, metadata: Mapping[str, str], wait: bool = True
    ) -> list[Operation]:
        """Deletes every sandbox that has all of this metadata, queued ones too."""
        return run_sync(self._aio.delete_sandboxes(metadata=metadata, wait=wait))

    def snapshots(
        self, *, sandbox_id: str | None = None, name: str | None = None, limit: int | None = None
    ) -> list[SnapshotInfo]:
        """Every match, or the first `limit`, newest first."""
        return run_sync(self._aio.snapshots(sandbox_id=sandbox_id, name=name, limit=limit))

    def snapshot(self, reference: str) -> SnapshotInfo:
        """By id, by name, or by a unique prefix of an id."""
        return run_sync(self._aio.snapshot(reference))

    def delete_snapshot(self, snapshot: SnapshotInfo | str, *, wait: bool = True) -> Operation:
        """Sandboxes that were made from it are not affected."""
        return run_sync(self._aio.delete_snapshot(snapshot, wait=wait))

    def copy_snapshot(
        self, snapshot: SnapshotInfo | str, region: str, *, name: str | None = None
    ) -> SnapshotInfo:
        """Copies a snapshot to another region. Sandboxes made from the copy run there."""
        return run_sync(self._aio.copy_snapshot(snapshot, region, name=name))

    def regions(self) -> list[RegionInfo]:
        return run_sync(self._aio.regions())

    def operations(
        self, *, limit: int | None = None, **filters: Unpack[OperationFilter]
    ) -> list[Operation]:
        """Every match, or the first `limit`, newest first."""
        return run_sync(self._aio.operations(limit=limit, **filters))

    def operation(self, operation_id: str, *, wait_s: float = 0) -> Operation:
        """The operation once it has ended, in whatever way, or as it is after `wait_s`."""
        return run_sync(self._aio.operation(operation_id, wait_s=wait_s))

    def wait(
        self, operation: Operation | str, *, on_progress: OnProgress | None = None
    ) -> Operation:
        """Waits for the operation to end, and raises `OperationFailedError` unless it succeeded."""
        return run_sync(self._aio.wait(operation, on_progress=on_progress))

    def cancel(self, operation: Operation | str) -> Operation:
        """Cancels a queued operation or a running build, and returns it. It is safe to repeat.

        Any other operation raises `ConflictError`. Canceling a create deletes its sandbox.
        """
        return run_sync(self._aio.cancel(operation))

    def event_page(
        self, *, limit: int | None = None, **filters: Unpack[EventFilter]
    ) -> Page[CloudEvent]:
        return run_sync(self._aio.event_page(limit=limit, **filters))

    def events(
        self, *, follow: bool = False, **filters: Unpack[EventFilter]
    ) -> Generator[CloudEvent, None, None]:
        """The history, oldest first. With `follow` it goes on with live events and never ends."""
        return iterate_sync(self._aio.events(follow=follow, **filters))

    def event_cursor(self) -> str:
        """The end of the history so far, from which to follow only what is new."""
        return run_sync(self._aio.event_cursor())

    def usage(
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
        return run_sync(self._aio.usage(since, until, by=by, regions=regions))

    def close(self) -> None:
        run_sync(self._aio.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@lru_cache(maxsize=8)
def _shared_client(connection: Connection) -> Client:
    return Client(connection.urls, connection.api_key)
