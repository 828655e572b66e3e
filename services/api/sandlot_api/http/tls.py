"""Accepts TLS connections, with a certificate that can be renewed while the api runs.

The event loop's own TLS server shows a connection only after its handshake. Until then it would
escape the limit on connections.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

import structlog

from sandlot_shared.runtime.certificates import ServerCertificate, read_certificates
from sandlot_shared.runtime.settings import SettingsError

log = structlog.get_logger()

RELOAD_EVERY_S = 2.0
_ACCEPT_AGAIN_S = 0.1


class Certificate:
    """The newest usable content of the two files."""

    def __init__(self, certificate_file: str | None, key_file: str | None) -> None:
        self._files = certificate_file, key_file
        self._served = ServerCertificate.read(*self._files)
        self.context = self._served.context()
        if problem := self._served.date_problem():
            log.error("clients will refuse the TLS certificate", why=f"it {problem}")

    async def follow(self) -> None:
        """A renewal that is bad or half written leaves the present certificate in use."""
        logged = None
        while True:
            await asyncio.sleep(RELOAD_EVERY_S)
            try:
                await asyncio.to_thread(self._reload)
                logged = None
            except SettingsError as error:
                if logged != str(error):
                    log.warning("keeping the present TLS certificate", why=(logged := str(error)))

    def _reload(self) -> None:
        # The key is read only for a new chain, because checking an RSA key takes long.
        if read_certificates(str(self._files[0])) == self._served.chain:
            return
        renewed = ServerCertificate.read(*self._files)
        if problem := renewed.date_problem():
            raise SettingsError(f"{self._files[0]} {problem}")
        self.context, self._served = renewed.context(), renewed
        log.info("serving a renewed TLS certificate")


class Handshake:
    """A connection that has not finished its handshake."""

    serves_tenant = False

    def __init__(self, client: socket.socket) -> None:
        self._client = client

    def abort(self) -> None:
        # The event loop owns the descriptor, and closes it when the handshake fails.
        with suppress(OSError):
            self._client.shutdown(socket.SHUT_RDWR)

    async def run(
        self, certificate: Certificate, protocol: Callable[[], asyncio.Protocol], timeout_s: float
    ) -> None:
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                protocol, self._client, ssl=certificate.context, ssl_handshake_timeout=timeout_s
            )


async def accept(listener: socket.socket, on_client: Callable[[socket.socket], None]) -> None:
    listener.setblocking(False)
    while True:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            log.warning("could not accept a connection", error=str(error))
            await asyncio.sleep(_ACCEPT_AGAIN_S)
        else:
            on_client(client)
            # A full backlog would otherwise keep aborted connections from being closed.
            await asyncio.sleep(0)
