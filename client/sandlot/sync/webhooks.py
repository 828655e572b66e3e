"""A tenant's webhooks."""

import builtins
from typing import Unpack

from sandlot.aio.webhooks import AsyncWebhooks
from sandlot.options import WebhookOptions
from sandlot.sync.driving import drive
from sandlot_shared.wire import Delivery, WebhookInfo


class Webhooks:
    def __init__(self, twin: AsyncWebhooks) -> None:
        self._twin = twin

    def put(self, name: str, url: str, **options: Unpack[WebhookOptions]) -> WebhookInfo:
        """A new one gets what happens from now on. The answer has its `secret`."""
        return drive(self._twin.put(name, url, **options))

    def list(self) -> builtins.list[WebhookInfo]:
        return drive(self._twin.list())

    def deliveries(self, name: str, *, limit: int = 100) -> builtins.list[Delivery]:
        """The newest attempts, up to 1000."""
        return drive(self._twin.deliveries(name, limit=limit))

    def replay(self, name: str, cursor: str | None = None) -> WebhookInfo:
        """Delivers all after the cursor, or without one the whole history."""
        return drive(self._twin.replay(name, cursor))

    def delete(self, name: str) -> None:
        drive(self._twin.delete(name))
