"""A tenant's secrets, which the egress gateway adds to requests. No call reads one back."""

from sandlot.aio.secrets import AsyncSecrets
from sandlot.sync.driving import drive
from sandlot_shared.wire import SecretInfo


class Secrets:
    def __init__(self, twin: AsyncSecrets) -> None:
        self._twin = twin

    def put(self, name: str, value: str) -> SecretInfo:
        """Stores or rotates it. Every later request carries the new value."""
        return drive(self._twin.put(name, value))

    def list(self) -> list[SecretInfo]:
        return drive(self._twin.list())

    def delete(self, name: str) -> None:
        drive(self._twin.delete(name))
