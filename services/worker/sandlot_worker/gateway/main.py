"""The gateway's process. It ends when its worker does, and every connection with it."""

import asyncio
import encodings.idna  # noqa: F401  The ssl module loads it late, when we may no longer read it.
import os
import socket
import sys
import time
from contextlib import suppress

import dns.asyncbackend
import dns.rdata
import uvloop

from sandlot_shared import telemetry
from sandlot_shared.egress.authority import Issuer
from sandlot_shared.egress.rules import Rules
from sandlot_shared.link import Link, LinkBroken
from sandlot_shared.settings import EgressSettings, load
from sandlot_shared.wire import NO_NETWORK
from sandlot_worker.gateway import messages
from sandlot_worker.gateway.certificates import Certificates
from sandlot_worker.gateway.doors import Doors
from sandlot_worker.gateway.guest import Guest
from sandlot_worker.gateway.outside import Outside

UID = 65204
# Guests' traffic yields to the worker, through which their commands pass.
_NICENESS = 5
_LISTENERS = 3
_CLOSED = Rules(NO_NETWORK, {})


class Gateway:
    def __init__(self, link: Link, handles: socket.socket, outside: Outside) -> None:
        self._link = link
        self._handles = handles
        self._outside = outside
        self._doors: dict[str, Doors] = {}
        self._lease = messages.Lease(0, [])
        self._lapsing: asyncio.Task[None] | None = None
        # The rules that hold for each of these while the lease does.
        self._leased: dict[str, Rules] = {}

    async def run(self) -> None:
        first = await self._link.receive(messages.TO_GATEWAY)
        assert isinstance(first, messages.Configure)
        certificates = Certificates(Issuer(first.signing_seed, first.certificate))
        _load_all_modules(certificates)
        _give_up_root()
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
                case messages.Secrets() if doors := self._doors.get(message.sandbox_id):
                    doors.guest.take_secrets(message.values)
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
            guest = Guest(message.sandbox_id, rules, self._outside, self._link.post)
            self._doors[message.sandbox_id] = Doors(guest, sockets, certificates)
        elif doors := self._doors.get(message.sandbox_id):
            await doors.enforce(rules)

    def _leased_rules(self, sandbox_id: str) -> Rules:
        holds = time.monotonic() < self._lease.until and sandbox_id not in self._lease.fenced
        return self._leased[sandbox_id] if holds else _CLOSED

    async def _follow_lease(self) -> None:
        for sandbox_id in list(self._leased):
            doors = self._doors.get(sandbox_id)
            if doors and (rules := self._leased_rules(sandbox_id)) is not doors.guest.rules:
                await doors.enforce(rules)

    async def _lapse(self) -> None:
        while (left_s := self._lease.until - time.monotonic()) > 0:
            await asyncio.sleep(left_s)
        await self._follow_lease()

    async def _release(self, sandbox_id: str) -> None:
        self._leased.pop(sandbox_id, None)
        if doors := self._doors.pop(sandbox_id, None):
            await doors.close()


def _load_all_modules(certificates: Certificates) -> None:
    """Python may be installed where only root can read it."""
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    certificates.context_for("localhost")


def _give_up_root() -> None:
    os.nice(_NICENESS)
    os.setgroups([])
    os.setresgid(UID, UID, UID)
    os.setresuid(UID, UID, UID)


async def _serve(channel: socket.socket, handles: socket.socket) -> None:
    link = Link(*await asyncio.open_unix_connection(sock=channel))
    with suppress(LinkBroken):
        await Gateway(link, handles, Outside(load(EgressSettings))).run()
    # At once: the next worker needs the guests' ports.
    os._exit(0)


def main() -> None:
    telemetry.configure_logs("warning")
    # The ssl module would print a traceback for each SNI that is not ASCII.
    sys.unraisablehook = lambda _: None
    uvloop.run(_serve(*(socket.socket(fileno=int(fd)) for fd in sys.argv[1:])))
