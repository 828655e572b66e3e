"""A tenant's API keys."""

import builtins
from collections.abc import Sequence

from sandlot.aio.keys import AsyncKeys
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import Identity, KeyInfo, KeyScope, NewKey


class Keys:
    def __init__(self, aio: AsyncKeys) -> None:
        self._aio = aio

    def create(
        self,
        label: str = "",
        *,
        scopes: Sequence[KeyScope] = ("use",),
        expires_in_s: float | None = None,
    ) -> NewKey:
        """The result's `key` cannot be shown again. It never outlives the calling key."""
        return run_sync(self._aio.create(label, scopes=scopes, expires_in_s=expires_in_s))

    def list(self, *, include_inactive: bool = False) -> builtins.list[KeyInfo]:
        """Newest first. `include_inactive` adds those that are revoked or expired."""
        return run_sync(self._aio.list(include_inactive=include_inactive))

    def whoami(self) -> Identity:
        """The tenant and the scopes of this client's key. Any key may ask."""
        return run_sync(self._aio.whoami())

    def revoke(self, key_id: str, *, cascade: bool = False) -> None:
        """Ends the key and what it made. The keys that it made end only with `cascade`."""
        run_sync(self._aio.revoke(key_id, cascade=cascade))
