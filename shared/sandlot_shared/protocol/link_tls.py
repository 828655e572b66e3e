"""TLS on the link from the api to a worker.

Both ends derive the worker's certificate from the worker's key. So there is no certificate
authority to run, and the api trusts only that one certificate.
"""

import os
import ssl
from datetime import UTC, datetime
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import split_address

SCHEME = "tls://"


def host_and_port(address: str) -> tuple[str, int]:
    """Splits a worker's address, with or without the scheme."""
    return split_address(address.removeprefix(SCHEME))


def server_context(worker_key: bytes) -> ssl.SSLContext:
    private, certificate = _identity(worker_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with open(os.memfd_create("link"), "wb", buffering=0) as file:
        file.write(certificate)
        file.write(private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


@lru_cache(1024)
def client_context(worker_key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.load_verify_locations(cadata=_identity(worker_key)[1].decode())
    return context


def _identity(worker_key: bytes) -> tuple[Ed25519PrivateKey, bytes]:
    """Ed25519 signatures are deterministic, so both ends produce the same certificate."""
    private = Ed25519PrivateKey.from_private_bytes(keys.derive(worker_key, "link-tls"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Sandlot worker")])
    since, until = (datetime(year, 1, 1, tzinfo=UTC) for year in (2020, 2120))
    draft = x509.CertificateBuilder(name, name, private.public_key(), 1, since, until)
    return private, draft.sign(private, None).public_bytes(Encoding.PEM)
