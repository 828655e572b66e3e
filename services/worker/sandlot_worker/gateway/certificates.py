"""A TLS context for each host that the gateway stands in for."""

import os
import ssl
import time
from functools import lru_cache

from sandlot_shared.egress.authority import Issuer
from sandlot_shared.egress.entries import Host

_REMEMBERED_HOSTS = 1024
_RENEW_AFTER_S = 24 * 3600


class Certificates:
    def __init__(self, issuer: Issuer) -> None:
        self._issuer = issuer
        self._cached = lru_cache(_REMEMBERED_HOSTS)(self._make)

    def context_for(self, host: Host) -> ssl.SSLContext:
        return self._cached(host, time.time() // _RENEW_AFTER_S)

    def _make(self, host: Host, _period: float) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        # OpenSSL loads a key only from a file.
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(self._issuer.chain_and_key(host))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
