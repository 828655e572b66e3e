"""The messages between the worker and its gateway."""

import msgspec
from msgspec import Struct

from sandlot_shared.domain.events import EgressAllowed, EgressDenied
from sandlot_shared.protocol.wire import NetworkPolicy


class Message(Struct, tag=True, frozen=True):
    pass


class Configure(Message, frozen=True):
    """The first message. The gateway signs certificates for intercepted hosts with this key."""

    signing_seed: bytes
    certificate: str


class Enforce(Message, frozen=True):
    """Sets a sandbox's policy. With `listeners`, a new VM's sockets were sent just before."""

    sandbox_id: str
    policy: NetworkPolicy
    lists: dict[str, list[str]]
    listeners: bool = False
    needs_lease: bool = False


class Lease(Message, frozen=True):
    """The worker's lease, and the sandboxes that it fences.

    The gateway times the lease itself. So if the worker hangs, a sandbox that is restored elsewhere
    still loses its network here.
    """

    until: float
    fenced: list[str]


class Release(Message, frozen=True):
    """Closes a sandbox's listeners and connections."""

    sandbox_id: str


class Ping(Message, frozen=True):
    """The gateway echoes it once it has applied all earlier messages."""

    number: int


class WantSecrets(Message, frozen=True):
    sandbox_id: str


class Secrets(Message, frozen=True):
    """The answer to `WantSecrets`. `values` is None if they could not be fetched."""

    sandbox_id: str
    values: dict[str, str] | None


class Decided(Message, frozen=True):
    """A connection or a query was allowed or denied."""

    sandbox_id: str
    event: EgressAllowed | EgressDenied


ToGateway = Configure | Enforce | Lease | Release | Ping | Secrets
ToWorker = Ping | WantSecrets | Decided

TO_GATEWAY: msgspec.msgpack.Decoder[ToGateway] = msgspec.msgpack.Decoder(ToGateway)
TO_WORKER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
