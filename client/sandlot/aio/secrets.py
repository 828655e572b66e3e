"""A tenant's secrets, which the egress gateway adds to requests. No call reads one back."""

from sandlot._http import paging
from sandlot._http.call import Call, path_of, with_json
from sandlot._http.session import Session
from sandlot_shared.protocol.wire import Page, SecretInfo

_SECRETS = "/v1/secrets"


class AsyncSecrets:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def put(self, name: str, value: str) -> SecretInfo:
        """Stores or rotates it. Every later request carries the new value."""
        call = with_json("PUT", path_of(_SECRETS, name), {"value": value})
        return await self._session.fetch(call, SecretInfo)

    async def list(self) -> list[SecretInfo]:
        return await paging.first(self._session, None, Call("GET", _SECRETS), Page[SecretInfo])

    async def delete(self, name: str) -> None:
        await self._session.send(Call("DELETE", path_of(_SECRETS, name)))
