"""A tenant's secrets, which the egress gateway adds to requests. No call reads one back."""

from sandlot.aio.secrets import AsyncSecrets
from sandlot.sync.run_sync import run_sync
from sandlot_shared.protocol.wire import SecretInfo


class Secrets:
    def __init__(self, aio: AsyncSecrets) -> None:
        self._aio = aio

    def put(self, name: str, value: str) -> SecretInfo:
        """Stores or rotates it. Every later request carries the new value."""
        return run_sync(self._aio.put(name, value))

    def list(self) -> list[SecretInfo]:
        return run_sync(self._aio.list())

    def delete(self, name: str) -> None:
        run_sync(self._aio.delete(name))
