"""A tenant's webhooks."""

import builtins
from typing import Unpack

from sandlot.aio.webhooks import AsyncWebhooks
from sandlot.options import WebhookOptions
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import Delivery, WebhookInfo


class Webhooks:
    def __init__(self, aio: AsyncWebhooks) -> None:
        self._aio = aio

    def put(self, name: str, url: str, **options: Unpack[WebhookOptions]) -> WebhookInfo:
        """Creates or replaces a webhook. A new one gets only later events. Returns its `secret`."""
        return run_sync(self._aio.put(name, url, **options))

    def list(self) -> builtins.list[WebhookInfo]:
        return run_sync(self._aio.list())

    def deliveries(self, name: str, *, limit: int = 100) -> builtins.list[Delivery]:
        """The newest attempts, up to 1000."""
        return run_sync(self._aio.deliveries(name, limit=limit))

    def replay(self, name: str, cursor: str | None = None) -> WebhookInfo:
        """Delivers the events after the cursor again, or without one the whole history."""
        return run_sync(self._aio.replay(name, cursor))

    def delete(self, name: str) -> None:
        run_sync(self._aio.delete(name))
