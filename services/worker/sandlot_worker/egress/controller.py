"""Keeps the egress gateway running, and tells it each sandbox's network policy.

A VM that the gateway does not know has no network access, so every failure here closes egress.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from sandlot_shared.domain.egress.rules import lists_in
from sandlot_shared.domain.events import Activity, EgressDenied
from sandlot_shared.protocol.messages import Order
from sandlot_shared.protocol.wire import Denial, NetworkPolicy
from sandlot_shared.runtime.background import Background
from sandlot_worker.egress.gateway import messages
from sandlot_worker.egress.gateway_process import GatewayProcess
from sandlot_worker.microvm.host.network import Network

_RESTART_DELAY_S = 0.5
_LIST_TIMEOUT_S = 5
_REMEMBERED_DENIALS = 32
# Repeats of a denial within this time are recorded once. One failed look-up is several DNS queries.
_SAME_DENIAL_S = 1

log = structlog.get_logger()


@dataclass
class _Enforcement:
    """What the gateway should enforce for one sandbox, and what it has denied lately."""

    network: Network
    policy: NetworkPolicy
    needs_lease: bool
    listening: bool = False
    # When each denial was last seen, and when it was last recorded as an event.
    denials: deque[tuple[float, Denial]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_DENIALS)
    )
    recorded_at: dict[Denial, float] = field(default_factory=dict)


class EgressController:
    def __init__(
        self,
        record_event: Callable[[str, Activity], None],
        fetch_secrets: Callable[[str], Awaitable[dict[str, str] | None]],
        request_heartbeat: Callable[[], None],
    ) -> None:
        self._request_heartbeat = request_heartbeat
        self._record_event = record_event
        self._fetch_secrets = fetch_secrets
        self._enforcements: dict[str, _Enforcement] = {}
        self._lists: dict[str, list[str]] = {}
        self._lists_received = asyncio.Event()
        self._lease = messages.Lease(0, [])
        self._gateway: GatewayProcess | None = None
        self._fetches = Background()

    async def run(self, configuration: messages.Configure) -> None:
        """Runs the gateway. If it ends, starts another and sends it all policies again."""
        while True:
            self._gateway = GatewayProcess()
            self._gateway.send(configuration)
            self._gateway.send(self._lease)
            for sandbox_id, enforcement in self._enforcements.items():
                enforcement.listening = False
                self._send_policy(sandbox_id)
            await self._gateway.run(self._handle)
            self._gateway = None
            log.error("the gateway has ended, and is started again")
            await asyncio.sleep(_RESTART_DELAY_S)

    async def enforce(self, order: Order, network: Network) -> None:
        """Applies the order's policy to the VM's network.

        A change of policy waits until the gateway has applied it. A new VM need not wait, because
        its connections queue in the listening sockets until the gateway has them.
        """
        sandbox_id, policy = order.sandbox_id, order.network
        enforcement = self._enforcements.get(sandbox_id)
        if enforcement and (enforcement.network, enforcement.policy) == (network, policy):
            if enforcement.needs_lease != order.needs_lease:
                enforcement.needs_lease = order.needs_lease
                self._send_policy(sandbox_id)
            return
        if lists_in(policy) - self._lists.keys():
            await self._refresh_lists()
        if enforcement and enforcement.network is network:
            enforcement.policy, enforcement.needs_lease = policy, order.needs_lease
            self._send_policy(sandbox_id)
            await self.flush()
        else:
            self._enforcements[sandbox_id] = _Enforcement(network, policy, order.needs_lease)
            self._send_policy(sandbox_id)

    async def flush(self) -> None:
        if self._gateway:
            await self._gateway.flush()

    def release(self, sandbox_id: str) -> None:
        if self._enforcements.pop(sandbox_id, None) and self._gateway:
            self._gateway.send(messages.Release(sandbox_id))

    def set_lease(self, until: float, fenced: list[str]) -> None:
        self._lease = messages.Lease(until, fenced)
        if self._gateway:
            self._gateway.send(self._lease)

    def set_host_lists(self, lists: dict[str, list[str]]) -> None:
        """Takes the named host lists from a heartbeat reply, and updates the policies that use
        them.
        """
        old, self._lists = self._lists, lists
        self._lists_received.set()
        changed = {name for name in old.keys() | lists if old.get(name) != lists.get(name)}
        for sandbox_id, enforcement in self._enforcements.items():
            # Also retry sandboxes without listeners. An earlier gateway may still have held their
            # ports.
            if not enforcement.listening or (changed and changed & lists_in(enforcement.policy)):
                self._send_policy(sandbox_id)

    def denials_since(self, sandbox_id: str, moment: float) -> list[Denial]:
        enforcement = self._enforcements.get(sandbox_id)
        return [denial for at, denial in enforcement.denials if at >= moment] if enforcement else []

    async def _refresh_lists(self) -> None:
        """Asks for an early heartbeat, because a policy names a host list that is new here."""
        self._lists_received.clear()
        self._request_heartbeat()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._lists_received.wait(), _LIST_TIMEOUT_S)

    def _send_policy(self, sandbox_id: str) -> None:
        if self._gateway is None:
            return
        enforcement = self._enforcements[sandbox_id]
        try:
            sockets = [] if enforcement.listening else enforcement.network.listen_for_egress()
        except OSError as error:
            log.warning("a sandbox has no egress yet", sandbox_id=sandbox_id, why=str(error))
            self._gateway.send(messages.Release(sandbox_id))
            return
        enforcement.listening = True
        lists = {
            name: self._lists[name] for name in lists_in(enforcement.policy) & self._lists.keys()
        }
        enforce = messages.Enforce(
            sandbox_id, enforcement.policy, lists, bool(sockets), enforcement.needs_lease
        )
        self._gateway.send(enforce, sockets)

    def _handle(self, message: messages.ToWorker) -> None:
        if isinstance(message, messages.WantSecrets) and self._gateway:
            self._fetches.start(self._pass_secrets(self._gateway, message.sandbox_id))
        elif isinstance(message, messages.Decided):
            event, enforcement = message.event, self._enforcements.get(message.sandbox_id)
            if not (enforcement and isinstance(event, EgressDenied)) or _track_denial(
                enforcement, event
            ):
                self._record_event(message.sandbox_id, event)

    async def _pass_secrets(self, gateway: GatewayProcess, sandbox_id: str) -> None:
        gateway.send(messages.Secrets(sandbox_id, await self._fetch_secrets(sandbox_id)))


def _track_denial(enforcement: _Enforcement, event: EgressDenied) -> bool:
    """Remembers the denial. Returns whether it is new enough to be recorded as an event."""
    denial, now = Denial(event.host, event.port, event.rule, event.allow), time.monotonic()
    for earlier in [each for each in enforcement.denials if each[1] == denial]:
        enforcement.denials.remove(earlier)
    enforcement.denials.append((now, denial))
    enforcement.recorded_at = {
        key: at for key, at in enforcement.recorded_at.items() if at > now - _SAME_DENIAL_S
    }
    return enforcement.recorded_at.setdefault(denial, now) == now
