"""What the worker and its gateway tell each other."""

import msgspec
from msgspec import Struct

from sandlot_shared.events import EgressAllowed, EgressDenied
from sandlot_shared.wire import NetworkPolicy


class Message(Struct, tag=True, frozen=True):
    pass


class Configure(Message, frozen=True):
    """The first message."""

    signing_seed: bytes
    certificate: str


class Enforce(Message, frozen=True):
    """With `listeners`, the sandbox has a new VM, whose sockets were sent just before."""

    sandbox_id: str
    policy: NetworkPolicy
    lists: dict[str, list[str]]
    listeners: bool = False
    needs_lease: bool = False


class Lease(Message, frozen=True):
    """The gateway keeps it by itself, so that a worker that hangs lets no second copy be heard."""

    until: float
    fenced: list[str]


class Release(Message, frozen=True):
    sandbox_id: str


class Ping(Message, frozen=True):
    """Comes back once all before it holds."""

    number: int


class WantSecrets(Message, frozen=True):
    sandbox_id: str


class Secrets(Message, frozen=True):
    """Without `values`, they could not be fetched."""

    sandbox_id: str
    values: dict[str, str] | None


class Decided(Message, frozen=True):
    sandbox_id: str
    event: EgressAllowed | EgressDenied


ToGateway = Configure | Enforce | Lease | Release | Ping | Secrets
ToWorker = Ping | WantSecrets | Decided

TO_GATEWAY: msgspec.msgpack.Decoder[ToGateway] = msgspec.msgpack.Decoder(ToGateway)
TO_WORKER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
