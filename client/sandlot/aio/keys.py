"""A tenant's API keys."""

import builtins
from collections.abc import Sequence

from sandlot._http import paging
from sandlot._http.call import Call, path_of, post
from sandlot._http.session import Session
from sandlot_shared.protocol.wire import Identity, KeyInfo, KeyScope, NewKey, Page

_KEYS = "/v1/keys"


class AsyncKeys:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def create(
        self,
        label: str = "",
        *,
        scopes: Sequence[KeyScope] = ("use",),
        expires_in_s: float | None = None,
    ) -> NewKey:
        """The result's `key` cannot be shown again. It never outlives the calling key."""
        call = post(_KEYS, {"label": label, "scopes": scopes, "expires_in_s": expires_in_s})
        return await self._session.fetch(call, NewKey)

    async def list(self, *, include_inactive: bool = False) -> builtins.list[KeyInfo]:
        """Newest first. `include_inactive` adds those that are revoked or expired."""
        call = Call("GET", _KEYS, {"include_inactive": include_inactive or None})
        return await paging.first(self._session, None, call, Page[KeyInfo])

    async def whoami(self) -> Identity:
        """The tenant and the scopes of this client's key. Any key may ask."""
        return await self._session.fetch(Call("GET", "/v1/whoami"), Identity)

    async def revoke(self, key_id: str, *, cascade: bool = False) -> None:
        """Ends the key and what it made. The keys that it made end only with `cascade`."""
        call = Call("DELETE", path_of(_KEYS, key_id), {"cascade": cascade or None})
        await self._session.send(call)
