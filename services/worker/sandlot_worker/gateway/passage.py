"""One TCP connection of a guest, from its first bytes to its end."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address

import h11

from sandlot_shared.egress.entries import WEB_PORTS, Host, parse_host
from sandlot_shared.wire import Denial
from sandlot_worker.gateway import http, outside, peeking
from sandlot_worker.gateway.certificates import Certificates
from sandlot_worker.gateway.guest import Guest
from sandlot_worker.gateway.opening import Opening, kind_of
from sandlot_worker.gateway.outside import Unreachable
from sandlot_worker.gateway.routing import Attempt, Denied, Route, require, route
from sandlot_worker.gateway.streams import Stream, TcpStream, copy
from sandlot_worker.gateway.tls import TlsStream

# How long the guest has to speak first. After that, the server may be the one who does.
_WEB_PATIENCE_S = 30
_OTHER_PATIENCE_S = 0.25
_PATIENCE_BEFORE_DENIAL_S = 0.5
_SERVER_SPEAKS_FIRST = (21, 22, 25, 587, 3306)
_LAST_BYTES_S = 1
_FLUSH_TIMEOUT_S = 600
_UNKNOWN = Opening("unknown")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Passage:
    def __init__(self, guest: Guest, client: socket.socket, certificates: Certificates) -> None:
        self._guest = guest
        self._client = client
        self._certificates = certificates
        self._address, self._port = peeking.original_destination(client)
        self._names = guest.names_at(self._address)
        self._opening = _UNKNOWN
        self._route: Route | None = None
        self._relay: http.HttpRelay | None = None
        self._dialled: tuple[Host, IPv4Address] | None = None
        self._tcp: TcpStream | None = None
        self._stream: Stream | None = None
        self._held = ExitStack()
        # What the latest dial holds. A relay may dial many times.
        self._upstream = self._held.enter_context(ExitStack())

    async def run(self) -> None:
        """Unless it ends in order, the guest sees a reset, and not a download that looks whole."""
        with self._held, self._client.dup() as handle:
            handle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            try:
                if await self._serve() and self._stream and self._tcp:
                    self._stream.end_writing()
                    await self._tcp.flush_and_close()
                    handle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(8))
            except* (OSError, Unreachable, h11.ProtocolError):
                pass

    def still_holds(self) -> bool:
        """After a change of policy. Notes the denial if there is one."""
        rules = self._guest.rules
        try:
            if self._route:
                now = route(rules, self._attempt())
                # A tunnel cannot be opened later, nor led to a server of the gateway's choice.
                led_elsewhere = now.host != self._route.host and rules.mode != "public"
                if not self._route.opened and (now.opened or led_elsewhere):
                    return False
            if self._relay and self._relay.host:
                require(rules, self._relay.host, self._port)
            if self._dialled:
                host, address = self._dialled
                self._guest.outside.reachable(rules, host, [address], self._port)
        except Denied as denied:
            self._guest.note_denial(denied.denial)
            return False
        return True

    async def _serve(self) -> bool:
        try:
            server = await self._look()
            self._route = chosen = route(self._guest.rules, self._attempt())
            if chosen.opened:
                stream = await self._take_client(chosen.host)
                self._relay = http.HttpRelay(
                    self._guest, stream, chosen.host, self._port, self._dial_for_relay
                )
                await self._while_guest_stays(self._relay.run(self._called))
            else:
                assert chosen.host is not None
                await self._tunnel(server or await self._dial(chosen.host))
        except Denied as denied:
            return await self._refuse(denied.denial)
        return True

    async def _look(self) -> socket.socket | None:
        """Finds the opening. Returns the connection to a server that has spoken first."""
        rules, port = self._guest.rules, self._port
        if port in WEB_PORTS:
            self._opening = await peeking.peek(self._client, _WEB_PATIENCE_S)
            return None
        watched = rules.denies_names or any(rules.injections(name, port) for name in self._names)
        unwatched = rules.mode == "public" and not watched
        hurried = unwatched or port in _SERVER_SPEAKS_FIRST
        self._opening = await peeking.peek(self._client, 0 if hurried else _OTHER_PATIENCE_S)
        if self._opening.kind in ("http", "tls"):
            return None
        await self._recall_names()
        if self._opening != _UNKNOWN:
            return None
        try:
            host = route(self._guest.rules, self._attempt()).host
            assert host is not None
            server = await self._dial(host)
        except Denied:
            # It may yet name a host that is allowed, or be told why not.
            self._opening = await peeking.peek(self._client, _PATIENCE_BEFORE_DENIAL_S)
            return None
        if unwatched:
            return server
        await peeking.first_readable(self._client, server)
        if peeking.has_spoken(self._client):
            self._opening = await peeking.peek(self._client, _OTHER_PATIENCE_S)
            with suppress(Denied):
                if route(self._guest.rules, self._attempt()) == Route(host, opened=False):
                    return server
            self._upstream.close()
            return None
        return server

    async def _recall_names(self) -> None:
        """A guest may keep an address from before a wake, or from an earlier gateway."""
        if not self._names and self._guest.rules.denial(self._address, self._port):
            for name in self._guest.rules.names_on(self._port):
                with suppress(Unreachable):
                    if not self._guest.rules.denial(name, self._port) and (
                        self._address in await self._guest.outside.addresses_of(name)
                    ):
                        self._names = (name,)
                        return

    def _attempt(self) -> Attempt:
        return Attempt(self._opening, self._address, self._port, self._names)

    @property
    def _called(self) -> str:
        return self._opening.server_name or next(iter(self._names), str(self._address))

    async def _dial(self, host: Host) -> socket.socket:
        guest = self._guest
        self._upstream.close()
        found = await guest.outside.addresses_of(host)
        reachable = guest.outside.reachable(guest.rules, host, found, self._port)
        server, address = await outside.connect(reachable, self._port)
        self._dialled = host, address
        self._upstream.enter_context(server)
        # The policy may have changed meanwhile.
        require(guest.rules, host, self._port)
        guest.outside.reachable(guest.rules, host, [address], self._port)
        guest.note_allowed(host if isinstance(host, str) else self._called.lower(), self._port)
        return server

    async def _dial_for_relay(self, host: Host) -> Stream:
        server = await self._take_server(await self._dial(host))
        if self._opening.kind != "tls":
            return server
        try:
            return await TlsStream.over(server, self._guest.outside.tls, str(host))
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"its certificate is not valid: {error.verify_message}") from None
        except OSError as error:
            raise Unreachable(f"TLS failed: {error}") from None

    async def _take_server(self, connection: socket.socket) -> TcpStream:
        server = await TcpStream.of(connection)
        self._upstream.callback(server.abort)
        return server

    async def _take_client(self, tls_as: Host | None) -> Stream:
        self._stream = self._tcp = await TcpStream.of(self._client)
        self._held.callback(self._tcp.abort)
        if tls_as:
            self._stream = await TlsStream.over(self._tcp, self._certificates.context_for(tls_as))
        return self._stream

    async def _tunnel(self, server_socket: socket.socket) -> None:
        server = await self._take_server(server_socket)
        client = await self._take_client(None)

        async def outwards() -> None:
            seen = b""
            while self._opening == _UNKNOWN and (chunk := await client.read()):
                # What turns out to be HTTP or TLS after all is cut before it names a host.
                if (kind := kind_of(seen := seen + chunk)) == "other":
                    self._opening = Opening(kind)
                elif kind != "unknown" and self._guest.rules.mode != "public":
                    rule = "HTTP and TLS must begin a connection, without a long pause"
                    self._guest.note_denial(Denial(self._called, self._port, rule))
                    raise ConnectionAbortedError(rule)
                elif kind != "unknown":
                    self._opening = Opening(kind)
                await server.write(chunk)
            await copy(client, server)

        async def both_ways() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(outwards())
                tasks.create_task(copy(server, client))
            await asyncio.wait_for(server.flush_and_close(), _FLUSH_TIMEOUT_S)

        await self._while_guest_stays(both_ways())

    async def _while_guest_stays(self, work: Coroutine[None, None, None]) -> None:
        """A silent server would otherwise hold the connection of a guest that has gone."""

        async def watch() -> None:
            assert self._tcp is not None
            await self._tcp.lost.wait()
            # What the guest sent last may still be on its way out.
            await asyncio.sleep(_LAST_BYTES_S)
            raise ConnectionResetError("the guest has gone")

        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            await work
            watcher.cancel()

    async def _refuse(self, denial: Denial) -> bool:
        self._guest.note_denial(denial)
        self._route = self._dialled = None
        if self._opening.kind not in ("http", "tls") or not self._guest.explanations.take():
            return False
        tls_as = parse_host(self._opening.server_name or "") or self._address
        stream = await self._take_client(tls_as if self._opening.kind == "tls" else None)
        await http.refuse(self._guest, stream, denial)
        return True
