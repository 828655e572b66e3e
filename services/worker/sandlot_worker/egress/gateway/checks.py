"""Applies a sandbox's policy to the requests of one connection, in either version of HTTP."""

from http import HTTPStatus
from typing import NamedTuple, Self

import h11

from sandlot_shared.domain.egress.entries import Host
from sandlot_shared.protocol.wire import Denial, Injection
from sandlot_worker.egress.gateway import requests
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.routing import Denied, require
from sandlot_worker.egress.gateway.upstream import Unreachable


class Refusal(NamedTuple):
    """What the gateway answers in the server's place."""

    status: HTTPStatus
    text: str

    @classmethod
    def of(cls, denial: Denial) -> Self:
        remedy = f"; to let it through, allow {denial.allow}" if denial.allow else ""
        text = f"Sandlot denied {denial.host}:{denial.port}: {denial.rule}{remedy}"
        return cls(HTTPStatus.FORBIDDEN, text)


class RequestChecker:
    """A connection serves one host: the SNI, or without TLS the first request's Host."""

    def __init__(self, guest: Guest, sni: Host | None, port: int, display_name: str) -> None:
        """`display_name` names the destination in a denial, until a request has named its host."""
        self.host = sni
        self._guest = guest
        self._is_tls = sni is not None
        self._port = port
        self._display_name = display_name

    def check(self, request: h11.Request) -> Host:
        """Returns the request's host, or raises `Denied` or `InvalidRequest`."""
        host = requests.host_of(request, self._port)
        require(self._guest.rules, host, self._port)
        if self.host not in (None, host):
            first = "the SNI" if self._is_tls else "the connection's first"
            raise Denied(Denial(str(host), self._port, f"the Host is not {first}, {self.host}"))
        self.host = host
        return host

    async def secret_headers(self) -> requests.Headers:
        secrets = await self._guest.secrets() if self._injections() else {}
        # Look the injections up again, since the policy may have changed while the secrets were
        # fetched.
        return requests.secret_headers(self._injections(), secrets)

    def refuse(self, error: Exception) -> Refusal:
        """Explains the error, and reports it if it is a denial."""
        host = str(self.host or self._display_name)
        if isinstance(error, Unreachable):
            text = f"Sandlot could not reach {host}:{self._port}: {error}"
            return Refusal(HTTPStatus.BAD_GATEWAY, text)
        denial = error.denial if isinstance(error, Denied) else Denial(host, self._port, str(error))
        self._guest.report_denial(denial)
        return Refusal.of(denial)

    def _injections(self) -> list[Injection]:
        if self.host is None or not self._is_tls:
            return []
        return self._guest.rules.injections(self.host, self._port)
