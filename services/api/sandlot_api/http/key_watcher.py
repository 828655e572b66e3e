"""Ends the open requests of keys and links that stop working, and records keys' last use."""

from datetime import UTC, datetime

from sandlot_api.http.open_requests import OpenRequest
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.runtime.retries import PeriodicTask
from sandlot_shared.store import Store
from sandlot_shared.store.config import key_use, tenants

_EVERY_S = 1.0


class KeyWatcher:
    """Polls the database, which covers expiry and revocation by any api or region alike.

    It makes one query for all open requests, and none while there are none.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._requests: dict[OpenRequest, tuple[str, str | None]] = {}
        self._uses: dict[str, datetime] = {}

    def watch(
        self, request: OpenRequest, admission: tenants.Admission, link_id: str | None = None
    ) -> None:
        self._requests[request] = admission.key_id, link_id
        if not admission.was_used_lately:
            self._uses[admission.key_id] = datetime.now(UTC)

    async def run(self) -> None:
        await PeriodicTask("watching keys", self._check, _EVERY_S).run()

    async def _check(self) -> None:
        self._requests = {each: ids for each, ids in self._requests.items() if each.is_open}
        # A copy, because a request that begins during the query is not covered by its answer.
        if watched := list(self._requests.items()):
            asked = {link_id or key_id for _, (key_id, link_id) in watched}
            active = await key_use.active_among(self._store, asked)
            for request, (key_id, link_id) in watched:
                if (link_id or key_id) not in active:
                    request.revoke(_link_refused() if link_id else tenants.key_refused())
        if uses := dict(self._uses):
            await key_use.record(self._store, uses)
            for key_id in uses:
                del self._uses[key_id]


def _link_refused() -> RequestError:
    return RequestError(Code.PERMISSION_DENIED, "this link is revoked, or has expired")
