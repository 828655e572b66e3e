"""A tenant's webhooks."""

import builtins
from typing import Unpack

from sandlot._http import paging
from sandlot._http.call import Call, check_options, path_of, post, with_json
from sandlot._http.session import Session
from sandlot.options import WebhookOptions
from sandlot_shared.protocol.wire import Delivery, Page, WebhookInfo

_WEBHOOKS = "/v1/webhooks"


class AsyncWebhooks:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def put(self, name: str, url: str, **options: Unpack[WebhookOptions]) -> WebhookInfo:
        """Creates or replaces a webhook. A new one gets only later events. Returns its `secret`."""
        check_options(options, WebhookOptions.__optional_keys__)
        call = with_json("PUT", path_of(_WEBHOOKS, name), {"url": url, **options})
        return await self._session.fetch(call, WebhookInfo)

    async def list(self) -> builtins.list[WebhookInfo]:
        return await paging.first(self._session, None, Call("GET", _WEBHOOKS), Page[WebhookInfo])

    async def deliveries(self, name: str, *, limit: int = 100) -> builtins.list[Delivery]:
        """The newest attempts, up to 1000."""
        call = Call("GET", f"{path_of(_WEBHOOKS, name)}/deliveries")
        return await paging.first(self._session, limit, call, Page[Delivery])

    async def replay(self, name: str, cursor: str | None = None) -> WebhookInfo:
        """Delivers the events after the cursor again, or without one the whole history."""
        call = post(f"{path_of(_WEBHOOKS, name)}/replay", {"cursor": cursor})
        return await self._session.fetch(call, WebhookInfo)

    async def delete(self, name: str) -> None:
        await self._session.send(Call("DELETE", path_of(_WEBHOOKS, name)))
