"""A private CA for a region's NATS, and the certificate that its servers share.

The keys derive from the account's seed and the dates are fixed, so an upgrade changes neither.
"""

from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from sandlot_cli.errors import CliError
from sandlot_shared.runtime import authority, keys
from sandlot_shared.runtime.certificates import subject_name

_ROLE = "NATS"
_VALIDITY = (datetime(2025, 1, 1, tzinfo=UTC), datetime(2075, 1, 1, tzinfo=UTC))
# In a cluster, each server is also a client of the others.
_USES = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]


def files(account_seed: str, hosts: Sequence[str]) -> dict[str, str]:
    """`ca.pem` for clients, and `tls.pem` with the servers' certificate and key."""
    ca_key, key = (_key(account_seed, each) for each in ("nats-authority", "nats-server"))
    try:
        names = x509.SubjectAlternativeName([subject_name(each) for each in hosts])
    except ValueError as error:
        raise CliError(f"nats.names: {error}") from None
    leaf = (
        authority.builder(key, ca_key, *_VALIDITY, _ROLE)
        .serial_number(x509.random_serial_number())
        .add_extension(names, critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(_USES), critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return {
        "ca.pem": authority.ca_certificate(ca_key, ca_key, 0, _ROLE),
        "tls.pem": (leaf.public_bytes(Encoding.PEM) + private).decode(),
    }


def _key(account_seed: str, purpose: str) -> ec.EllipticCurvePrivateKey:
    return authority.private_key(keys.derive(account_seed.strip().encode(), purpose))
