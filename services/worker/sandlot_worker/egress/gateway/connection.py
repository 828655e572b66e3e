"""Handles one TCP connection of a guest: sniffs it, routes it, then tunnels or intercepts it."""

import asyncio
import socket
import struct
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address

import h11

from sandlot_shared.domain.egress.entries import WEB_PORTS, Host, parse_host
from sandlot_shared.protocol.wire import Denial
from sandlot_worker.egress.gateway import http, http2, sniff, upstream
from sandlot_worker.egress.gateway.checks import Refusal, RequestChecker
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.routing import Attempt, Denied, Route, require, route
from sandlot_worker.egress.gateway.sniff import Opening, kind_of
from sandlot_worker.egress.gateway.streams import Stream, TcpStream, copy
from sandlot_worker.egress.gateway.tls import HTTP1, HTTP2, Certificates, TlsStream
from sandlot_worker.egress.gateway.upstream import Unreachable

# How long to wait for the guest's first bytes. After that, assume a protocol in which the server
# speaks first.
_WEB_SNIFF_TIMEOUT_S = 30
_OTHER_SNIFF_TIMEOUT_S = 0.25
_DENIAL_SNIFF_TIMEOUT_S = 0.5
_SERVER_SPEAKS_FIRST = (21, 22, 25, 587, 3306)
_LAST_BYTES_S = 1
_FLUSH_TIMEOUT_S = 600
_UNKNOWN = Opening("unknown")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class GuestConnection:
    def __init__(self, guest: Guest, client: socket.socket, certificates: Certificates) -> None:
        self._guest = guest
        self._client = client
        self._certificates = certificates
        self._address, self._port = sniff.original_destination(client)
        self._names = guest.names_at(self._address)
        self._opening = _UNKNOWN
        self._route: Route | None = None
        self._checker: RequestChecker | None = None
        self._dialed: tuple[Host, IPv4Address] | None = None
        self._tcp: TcpStream | None = None
        self._stream: Stream | None = None
        self._protocol = HTTP1
        self._cleanup = ExitStack()
        # Closes the current connection to the server. An HTTP relay may dial many times.
        self._server_cleanup = self._cleanup.enter_context(ExitStack())

    async def run(self) -> None:
        """Serves the connection to its end.

        After any failure the guest sees a reset, so that a download that was cut off cannot look
        complete.
        """
        with self._cleanup, self._client.dup() as handle:
            handle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            try:
                if await self._serve() and self._stream and self._tcp:
                    self._stream.end_writing()
                    if self._protocol == HTTP2:
                        await self._linger(self._tcp)
                    await self._tcp.flush_and_close()
                    handle.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes(8))
            except* (OSError, Unreachable, h11.ProtocolError):
                pass

    def is_still_allowed(self) -> bool:
        """Checks the connection against a changed policy, and reports a denial."""
        rules = self._guest.rules
        try:
            if self._route:
                now = route(rules, self._attempt())
                # A running tunnel cannot be intercepted or sent to another server, so it must close
                # if the new policy asks for that.
                led_elsewhere = now.host != self._route.host and rules.mode != "public"
                if not self._route.intercepted and (now.intercepted or led_elsewhere):
                    return False
            if self._checker and self._checker.host:
                require(rules, self._checker.host, self._port)
            if self._dialed:
                host, address = self._dialed
                self._guest.upstream.reachable(rules, host, [address], self._port)
        except Denied as denied:
            self._guest.report_denial(denied.denial)
            return False
        return True

    async def _serve(self) -> bool:
        """Returns whether the connection ended cleanly."""
        try:
            server = await self._sniff()
            self._route = chosen = route(self._guest.rules, self._attempt())
            if chosen.intercepted:
                await self._intercept(chosen.host)
            else:
                assert chosen.host is not None
                await self._tunnel(server or await self._dial(chosen.host))
        except Denied as denied:
            return await self._refuse(denied.denial)
        return True

    async def _intercept(self, sni: Host | None) -> None:
        """Relays HTTP, in the same version on both sides."""
        guest, server = self._guest, None
        self._checker = checker = RequestChecker(guest, sni, self._port, self._display_name)
        if sni and self._opening.http2:
            # The server chooses the version, so its handshake must come before the guest's.
            try:
                server = await self._dial_tls(sni, offer_http2=True)
            except Unreachable as error:
                await self._explain(checker.refuse(error), sni)
                return
        stream = await self._take_client(sni, server.protocol if server else HTTP1)
        if server and server.protocol != self._protocol:
            server = None
        relay = http2.Http2Relay if self._protocol == HTTP2 else http.HttpRelay
        await self._until_guest_leaves(
            relay(guest, stream, checker, self._dial_for_relay, server).run()
        )

    async def _linger(self, client: TcpStream) -> None:
        """Reads until the guest closes.

        An HTTP/2 client sends window updates while it reads. One that met a closed socket would
        reset the connection, and the guest would lose the end of its answer.
        """
        self._server_cleanup.close()
        async with asyncio.timeout(_FLUSH_TIMEOUT_S):
            while await client.read():
                pass

    async def _sniff(self) -> socket.socket | None:
        """Finds out the protocol. Returns the connection to the server, if that took dialing it."""
        rules, port = self._guest.rules, self._port
        if port in WEB_PORTS:
            self._opening = await sniff.peek(self._client, _WEB_SNIFF_TIMEOUT_S)
            return None
        watched = rules.denies_names or any(rules.injections(name, port) for name in self._names)
        unwatched = rules.mode == "public" and not watched
        hurried = unwatched or port in _SERVER_SPEAKS_FIRST
        self._opening = await sniff.peek(self._client, 0 if hurried else _OTHER_SNIFF_TIMEOUT_S)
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
            # Wait a little longer. The guest may still name an allowed host, or speak a protocol in
            # which the denial can be explained.
            self._opening = await sniff.peek(self._client, _DENIAL_SNIFF_TIMEOUT_S)
            return None
        if unwatched:
            return server
        await sniff.first_readable(self._client, server)
        if sniff.greets_in_http2(server):
            # A gRPC server may speak first, but its client does not wait for that.
            await asyncio.wait_for(sniff.first_readable(self._client), _WEB_SNIFF_TIMEOUT_S)
        if sniff.has_spoken(self._client):
            self._opening = await sniff.peek(self._client, _OTHER_SNIFF_TIMEOUT_S)
            with suppress(Denied):
                if route(self._guest.rules, self._attempt()) == Route(host, intercepted=False):
                    return server
            self._server_cleanup.close()
            return None
        return server

    async def _recall_names(self) -> None:
        """Finds the allowed name behind an address that this gateway did not resolve.

        A guest may have cached the address before a wake, or from an earlier gateway.
        """
        if not self._names and self._guest.rules.denial(self._address, self._port):
            for name in self._guest.rules.names_on(self._port):
                with suppress(Unreachable):
                    if not self._guest.rules.denial(name, self._port) and (
                        self._address in await self._guest.upstream.addresses_of(name)
                    ):
                        self._names = (name,)
                        return

    def _attempt(self) -> Attempt:
        return Attempt(self._opening, self._address, self._port, self._names)

    @property
    def _display_name(self) -> str:
        return self._opening.server_name or next(iter(self._names), str(self._address))

    async def _dial(self, host: Host) -> socket.socket:
        guest = self._guest
        self._server_cleanup.close()
        found = await guest.upstream.addresses_of(host)
        reachable = guest.upstream.reachable(guest.rules, host, found, self._port)
        server, address = await upstream.connect(reachable, self._port)
        self._dialed = host, address
        self._server_cleanup.enter_context(server)
        # Check again, since the policy may have changed while connecting.
        require(guest.rules, host, self._port)
        guest.upstream.reachable(guest.rules, host, [address], self._port)
        guest.report_allowed(
            host if isinstance(host, str) else self._display_name.lower(), self._port
        )
        return server

    async def _dial_tls(self, host: Host, *, offer_http2: bool) -> TlsStream:
        server = await self._take_server(await self._dial(host))
        return await self._guest.upstream.handshake(server, host, offer_http2=offer_http2)

    async def _dial_for_relay(self, host: Host) -> Stream:
        if self._opening.kind != "tls":
            return await self._take_server(await self._dial(host))
        server = await self._dial_tls(host, offer_http2=self._protocol == HTTP2)
        if server.protocol != self._protocol:
            raise Unreachable("it does not speak HTTP/2, and the client offered nothing else")
        return server

    async def _take_server(self, connection: socket.socket) -> TcpStream:
        server = await TcpStream.of(connection)
        self._server_cleanup.callback(server.abort)
        return server

    async def _take_tcp(self) -> TcpStream:
        self._stream = self._tcp = await TcpStream.of(self._client)
        self._cleanup.callback(self._tcp.abort)
        return self._tcp

    async def _take_client(self, tls_as: Host | None, preferred: str = HTTP1) -> Stream:
        """Takes the guest's connection for HTTP, and settles the version."""
        tcp = await self._take_tcp()
        if not tls_as:
            self._protocol = HTTP2 if self._opening.http2 else HTTP1
            return tcp
        tls = await TlsStream.over(tcp, self._certificates.context_for(tls_as, preferred))
        self._stream, self._protocol = tls, tls.protocol
        return tls

    async def _tunnel(self, server_socket: socket.socket) -> None:
        server = await self._take_server(server_socket)
        client = await self._take_tcp()

        async def outwards() -> None:
            seen = b""
            while self._opening == _UNKNOWN and (chunk := await client.read()):
                # If the bytes turn out to be HTTP or TLS after all, cut the connection before they
                # can name a host that was never checked.
                if (kind := kind_of(seen := seen + chunk)) == "other":
                    self._opening = Opening(kind)
                elif kind != "unknown" and self._guest.rules.mode != "public":
                    rule = "HTTP and TLS must begin a connection, without a long pause"
                    self._guest.report_denial(Denial(self._display_name, self._port, rule))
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

        await self._until_guest_leaves(both_ways())

    async def _until_guest_leaves(self, work: Coroutine[None, None, None]) -> None:
        """Runs `work`, and cancels it once the guest has disconnected.

        Otherwise a silent server would keep the connection open for ever.
        """

        async def watch() -> None:
            assert self._tcp is not None
            await self._tcp.lost.wait()
            # Leave time for the guest's last bytes to reach the server.
            await asyncio.sleep(_LAST_BYTES_S)
            raise ConnectionResetError("the guest has gone")

        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            await work
            watcher.cancel()

    async def _refuse(self, denial: Denial) -> bool:
        """Reports the denial. Returns whether it could be explained to the guest with a 403."""
        self._guest.report_denial(denial)
        self._route = self._checker = self._dialed = None
        if self._opening.kind not in ("http", "tls") or not self._guest.explanations.take():
            return False
        tls_as = parse_host(self._opening.server_name or "") or self._address
        await self._explain(Refusal.of(denial), tls_as if self._opening.kind == "tls" else None)
        return True

    async def _explain(self, refusal: Refusal, tls_as: Host | None) -> None:
        stream = await self._take_client(tls_as)
        refuse = http2.refuse if self._protocol == HTTP2 else http.refuse
        await refuse(self._guest, stream, refusal)
