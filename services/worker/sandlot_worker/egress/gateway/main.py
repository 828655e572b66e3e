"""The gateway's entry point. The process ends with its worker, and closes every connection."""

import asyncio
import encodings.idna  # noqa: F401  ssl imports it lazily, which could fail without root.
import os
import socket
import sys
import time
from contextlib import suppress

import dns.asyncbackend
import dns.rdata
import uvloop

from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.protocol.link import Link, LinkBroken
from sandlot_shared.protocol.wire import NO_NETWORK
from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.authority import Issuer
from sandlot_shared.runtime.settings import EgressSettings, load
from sandlot_worker.egress.gateway import messages
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.listeners import Listeners
from sandlot_worker.egress.gateway.tls import Certificates
from sandlot_worker.egress.gateway.upstream import Upstream

UID = 65204
# Guests' traffic gets less CPU than the worker, which carries their commands.
_NICENESS = 5
_LISTENERS = 3
_CLOSED = Rules(NO_NETWORK, {})


class Gateway:
    """Applies the worker's messages, in order."""

    def __init__(self, link: Link, handles: socket.socket, upstream: Upstream) -> None:
        self._link = link
        self._handles = handles
        self._upstream = upstream
        self._listeners: dict[str, Listeners] = {}
        self._lease = messages.Lease(0, [])
        self._lapsing: asyncio.Task[None] | None = None
        # The rules of sandboxes that need the lease. They apply only while the lease holds.
        self._leased: dict[str, Rules] = {}

    async def run(self) -> None:
        first = await self._link.receive(messages.TO_GATEWAY)
        assert isinstance(first, messages.Configure)
        certificates = Certificates(Issuer(first.signing_seed, first.certificate))
        _load_all_modules(certificates)
        _drop_root()
        while True:
            match message := await self._link.receive(messages.TO_GATEWAY):
                case messages.Enforce():
                    await self._enforce(message, certificates)
                case messages.Lease():
                    self._lease = message
                    await self._follow_lease()
                    if self._lapsing:
                        self._lapsing.cancel()
                    self._lapsing = asyncio.create_task(self._lapse())
                case messages.Release():
                    await self._release(message.sandbox_id)
                case messages.Secrets() if listeners := self._listeners.get(message.sandbox_id):
                    listeners.guest.set_secrets(message.values)
                case messages.Ping():
                    self._link.post(message)

    async def _enforce(self, message: messages.Enforce, certificates: Certificates) -> None:
        rules = Rules(message.policy, message.lists)
        if message.listeners:
            await self._release(message.sandbox_id)
        self._leased.pop(message.sandbox_id, None)
        if message.needs_lease:
            self._leased[message.sandbox_id] = rules
            rules = self._leased_rules(message.sandbox_id)
        if message.listeners:
            sockets = [
                socket.socket(fileno=fd) for fd in socket.recv_fds(self._handles, 1, _LISTENERS)[1]
            ]
            guest = Guest(message.sandbox_id, rules, self._upstream, self._link.post)
            self._listeners[message.sandbox_id] = Listeners(guest, sockets, certificates)
        elif listeners := self._listeners.get(message.sandbox_id):
            await listeners.enforce(rules)

    def _leased_rules(self, sandbox_id: str) -> Rules:
        holds = time.monotonic() < self._lease.until and sandbox_id not in self._lease.fenced
        return self._leased[sandbox_id] if holds else _CLOSED

    async def _follow_lease(self) -> None:
        for sandbox_id in list(self._leased):
            listeners = self._listeners.get(sandbox_id)
            if listeners and (rules := self._leased_rules(sandbox_id)) is not listeners.guest.rules:
                await listeners.enforce(rules)

    async def _lapse(self) -> None:
        while (left_s := self._lease.until - time.monotonic()) > 0:
            await asyncio.sleep(left_s)
        await self._follow_lease()

    async def _release(self, sandbox_id: str) -> None:
        self._leased.pop(sandbox_id, None)
        if listeners := self._listeners.pop(sandbox_id, None):
            await listeners.close()


def _load_all_modules(certificates: Certificates) -> None:
    """Triggers lazy imports before root is dropped. Python may be readable only by root."""
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    certificates.context_for("localhost")


def _drop_root() -> None:
    os.nice(_NICENESS)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.setresuid(UID, UID, UID)


async def _serve(channel: socket.socket, handles: socket.socket) -> None:
    link = Link(*await asyncio.open_unix_connection(sock=channel))
    with suppress(LinkBroken):
        await Gateway(link, handles, Upstream(load(EgressSettings))).run()
    # Exit without clean-up, because the next worker is waiting for the guests' ports.
    os._exit(0)


def main() -> None:
    telemetry.configure_logs("warning")
    # The ssl module would print a traceback for each SNI that is not ASCII.
    sys.unraisablehook = lambda _: None
    uvloop.run(_serve(*(socket.socket(fileno=int(fd)) for fd in sys.argv[1:])))
