"""Which operator is calling, and what the operators' routes work with."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from sandlot_api.http import cursors
from sandlot_api.http.caller import Backend, HttpRequest, backend_of, key_of
from sandlot_api.http.open_requests import open_request_of
from sandlot_api.usecases.event_waiters import EventWaiters
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.store import Store
from sandlot_shared.store.config import operator_keys
from sandlot_shared.store.log.audit import OPERATOR


class _Dated(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def created_at(self) -> datetime: ...


@dataclass(frozen=True)
class Operator:
    """`sandlot admin` also runs these routes by itself, on the database, and then has no bus."""

    store: Store
    encryption_key: bytes
    event_waiters: EventWaiters
    key_id: str | None
    """The actor of the events that the call causes. None for the database's owner."""
    backend: Backend | None = None
    """The way to other regions. None without a bus."""

    async def announce(self, tenant_id: str) -> set[str]:
        """Returns the other regions that have the tenant's changes. The rest will poll them."""
        return await self.backend.config_sync.announce(tenant_id) if self.backend else set()

    def page(self, found: Iterable[_Dated], cursor: str | None, limit: int) -> wire.Page[Any]:
        """Pages a whole list, oldest first."""

        def place_of(item: _Dated) -> tuple[datetime, str]:
            return item.created_at, item.id

        after = cursors.list_place(self.store.region, cursor)
        rest = sorted((e for e in found if after is None or place_of(e) > after), key=place_of)
        return cursors.page(self.store.region, rest, limit, place_of)


async def authenticate(request: HttpRequest) -> None:
    backend = backend_of(request)
    if (key_id := await operator_keys.identify(backend.store, key_of(request))) is None:
        why = f"this is not an operator's key of the region {backend.store.region}, or is revoked"
        raise RequestError(Code.UNAUTHORIZED, why)
    open_request_of(request.scope).admit(backend.loads[OPERATOR])
    request.state.operator = Operator(
        backend.store, backend.encryption_key, backend.event_waiters, key_id, backend
    )


def operator_of(request: HttpRequest) -> Operator:
    operator: Operator = request.state.operator
    return operator
