"""The certificate authority with which egress gateways intercept TLS.

Guests trust their region's root certificate, so a sandbox can wake on any worker. The root's
private key is derived from the region's key, and each worker's from that worker's key, so no
private key is stored or sent.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import IPv4Address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandlot_shared.domain.egress.entries import Host
from sandlot_shared.runtime import keys

_PEM = serialization.Encoding.PEM
# Guests keep the root certificate in their snapshots. Fixed dates make it the same bytes each time
# it is generated.
_CA_VALIDITY = (datetime(2025, 1, 1, tzinfo=UTC), datetime(2075, 1, 1, tzinfo=UTC))
_GATEWAY = "egress gateway"
_LEAF_VALIDITY = timedelta(days=30)


def signing_seed(key: bytes) -> bytes:
    """A signing key's seed: the root's from the region's key, a gateway's from its worker's."""
    return keys.derive(key, "egress-authority")


@lru_cache(maxsize=1)
def root_certificate(region_key: bytes) -> str:
    key = private_key(signing_seed(region_key))
    return ca_certificate(key, key, path_length=1)


@lru_cache(maxsize=4096)
def worker_certificate(region_key: bytes, worker_id: str) -> str:
    key = private_key(signing_seed(keys.worker_key(region_key, worker_id)))
    return ca_certificate(key, private_key(signing_seed(region_key)), path_length=0)


class Issuer:
    """Issues leaf certificates for the hosts that a gateway intercepts."""

    def __init__(self, seed: bytes, certificate: str) -> None:
        self._key = private_key(seed)
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._rest = certificate.encode() + self._leaf_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def chain_and_key(self, host: Host) -> bytes:
        now = datetime.now(UTC)
        name = x509.IPAddress(host) if isinstance(host, IPv4Address) else x509.DNSName(host)
        leaf = (
            builder(self._leaf_key, self._key, now - timedelta(days=1), now + _LEAF_VALIDITY)
            .serial_number(x509.random_serial_number())
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        return leaf.sign(self._key, hashes.SHA256()).public_bytes(_PEM) + self._rest


def private_key(seed: bytes) -> ec.EllipticCurvePrivateKey:
    # Keep 255 bits, so that the number is below the order of the curve.
    return ec.derive_private_key(int.from_bytes(seed) >> 1 | 1, ec.SECP256R1())


def _fingerprint(key: ec.EllipticCurvePrivateKey) -> bytes:
    return hashlib.sha256(key.public_key().public_numbers().x.to_bytes(32)).digest()[:8]


def _name(key: ec.EllipticCurvePrivateKey, role: str) -> x509.Name:
    text = f"Sandlot {role} {_fingerprint(key).hex()}"
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def builder(
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    since: datetime,
    until: datetime,
    role: str = _GATEWAY,
) -> x509.CertificateBuilder:
    """Python 3.13 refuses a certificate that lacks the key identifiers."""
    own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signers = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(_name(key, role))
        .issuer_name(_name(signer, role))
        .public_key(key.public_key())
        .not_valid_before(since)
        .not_valid_after(until)
        .add_extension(own, critical=False)
        .add_extension(signers, critical=False)
    )


def ca_certificate(
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    path_length: int,
    role: str = _GATEWAY,
) -> str:
    signs_certificates = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        builder(key, signer, *_CA_VALIDITY, role)
        .serial_number(int.from_bytes(_fingerprint(key)) | 1)
        .add_extension(x509.BasicConstraints(ca=True, path_length=path_length), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(signer, hashes.SHA256(), ecdsa_deterministic=True)
    )
    return certificate.public_bytes(_PEM).decode()
