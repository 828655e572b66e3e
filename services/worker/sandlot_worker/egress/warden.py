"""Which policy holds for which VM. A VM that the gateway does not know has no way out."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from sandlot_shared.background import Background
from sandlot_shared.egress.rules import lists_in
from sandlot_shared.events import Activity, EgressDenied
from sandlot_shared.messages import Order
from sandlot_shared.wire import Denial, NetworkPolicy
from sandlot_worker.egress.process import GatewayProcess
from sandlot_worker.gateway import messages
from sandlot_worker.host.network import Network

_RESTART_DELAY_S = 0.5
_LIST_PATIENCE_S = 5
_REMEMBERED_DENIALS = 32
# One failed look-up is several queries.
_SAME_DENIAL_S = 1

log = structlog.get_logger()


@dataclass
class _Ward:
    network: Network
    policy: NetworkPolicy
    needs_lease: bool
    listening: bool = False
    # When each was last seen, and when it last went into history.
    denials: deque[tuple[float, Denial]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_DENIALS)
    )
    noted_at: dict[Denial, float] = field(default_factory=dict)


class Warden:
    def __init__(
        self,
        note: Callable[[str, Activity], None],
        fetch_secrets: Callable[[str], Awaitable[dict[str, str] | None]],
    ) -> None:
        self.on_unknown_list: Callable[[], None] = lambda: None
        self._note = note
        self._fetch_secrets = fetch_secrets
        self._wards: dict[str, _Ward] = {}
        self._lists: dict[str, list[str]] = {}
        self._lists_heard = asyncio.Event()
        self._lease = messages.Lease(0, [])
        self._gateway: GatewayProcess | None = None
        self._fetches = Background()

    async def run(self, configuration: messages.Configure) -> None:
        while True:
            self._gateway = GatewayProcess()
            self._gateway.send(configuration)
            self._gateway.send(self._lease)
            for sandbox_id, ward in self._wards.items():
                ward.listening = False
                self._tell(sandbox_id)
            await self._gateway.run(self._handle)
            self._gateway = None
            log.error("the gateway has ended, and is started again")
            await asyncio.sleep(_RESTART_DELAY_S)

    async def enforce(self, order: Order, network: Network) -> None:
        """A new VM's connections wait in their sockets, so only a change waits for the gateway."""
        sandbox_id, policy = order.sandbox_id, order.network
        ward = self._wards.get(sandbox_id)
        if ward and (ward.network, ward.policy) == (network, policy):
            if ward.needs_lease != order.needs_lease:
                ward.needs_lease = order.needs_lease
                self._tell(sandbox_id)
            return
        if lists_in(policy) - self._lists.keys():
            await self._hear_lists()
        if ward and ward.network is network:
            ward.policy, ward.needs_lease = policy, order.needs_lease
            self._tell(sandbox_id)
            await self.settle()
        else:
            self._wards[sandbox_id] = _Ward(network, policy, order.needs_lease)
            self._tell(sandbox_id)

    async def settle(self) -> None:
        if self._gateway:
            await self._gateway.settle()

    def release(self, sandbox_id: str) -> None:
        if self._wards.pop(sandbox_id, None) and self._gateway:
            self._gateway.send(messages.Release(sandbox_id))

    def take_lease(self, until: float, fenced: list[str]) -> None:
        self._lease = messages.Lease(until, fenced)
        if self._gateway:
            self._gateway.send(self._lease)

    def take_lists(self, lists: dict[str, list[str]]) -> None:
        """Called at each heartbeat."""
        old, self._lists = self._lists, lists
        self._lists_heard.set()
        changed = {name for name in old.keys() | lists if old.get(name) != lists.get(name)}
        for sandbox_id, ward in self._wards.items():
            # An earlier gateway may have held its ports for a moment.
            if not ward.listening or (changed and changed & lists_in(ward.policy)):
                self._tell(sandbox_id)

    def denials_since(self, sandbox_id: str, moment: float) -> list[Denial]:
        ward = self._wards.get(sandbox_id)
        return [denial for at, denial in ward.denials if at >= moment] if ward else []

    async def _hear_lists(self) -> None:
        self._lists_heard.clear()
        self.on_unknown_list()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._lists_heard.wait(), _LIST_PATIENCE_S)

    def _tell(self, sandbox_id: str) -> None:
        if self._gateway is None:
            return
        ward = self._wards[sandbox_id]
        try:
            sockets = [] if ward.listening else ward.network.listen_for_egress()
        except OSError as error:
            log.warning("a sandbox has no egress yet", sandbox_id=sandbox_id, why=str(error))
            self._gateway.send(messages.Release(sandbox_id))
            return
        ward.listening = True
        lists = {name: self._lists[name] for name in lists_in(ward.policy) & self._lists.keys()}
        enforce = messages.Enforce(sandbox_id, ward.policy, lists, bool(sockets), ward.needs_lease)
        self._gateway.send(enforce, sockets)

    def _handle(self, message: messages.ToWorker) -> None:
        if isinstance(message, messages.WantSecrets) and self._gateway:
            self._fetches.start(self._pass_secrets(self._gateway, message.sandbox_id))
        elif isinstance(message, messages.Decided):
            event, ward = message.event, self._wards.get(message.sandbox_id)
            if not (ward and isinstance(event, EgressDenied)) or _is_news(ward, event):
                self._note(message.sandbox_id, event)

    async def _pass_secrets(self, gateway: GatewayProcess, sandbox_id: str) -> None:
        gateway.send(messages.Secrets(sandbox_id, await self._fetch_secrets(sandbox_id)))


def _is_news(ward: _Ward, event: EgressDenied) -> bool:
    denial, now = Denial(event.host, event.port, event.rule, event.allow), time.monotonic()
    for earlier in [each for each in ward.denials if each[1] == denial]:
        ward.denials.remove(earlier)
    ward.denials.append((now, denial))
    ward.noted_at = {key: at for key, at in ward.noted_at.items() if at > now - _SAME_DENIAL_S}
    return ward.noted_at.setdefault(denial, now) == now
