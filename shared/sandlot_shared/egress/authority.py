"""The certificates with which gateways open TLS.

Guests trust their region's root, so a sandbox can wake on any worker. The root's key follows from
the region's key and each worker's from its own, so no key is stored or sent.
"""

import hashlib
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import IPv4Address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandlot_shared import keys
from sandlot_shared.egress.entries import Host

_PEM = serialization.Encoding.PEM
# Guests keep the root in their snapshots, so it is the same bytes each time it is made.
_LIFE_OF_AUTHORITY = (datetime(2025, 1, 1, tzinfo=UTC), datetime(2075, 1, 1, tzinfo=UTC))
_LIFE_OF_LEAF = timedelta(days=30)


def signing_seed(key: bytes) -> bytes:
    """From the region's key for the root, and from a worker's key for its gateway."""
    return keys.derive(key, "egress-authority")


@lru_cache(maxsize=1)
def root_certificate(region_key: bytes) -> str:
    key = _private_key(signing_seed(region_key))
    return _authority(key, key, path_length=1)


@lru_cache(maxsize=4096)
def worker_certificate(region_key: bytes, worker_id: str) -> str:
    key = _private_key(signing_seed(keys.worker_key(region_key, worker_id)))
    return _authority(key, _private_key(signing_seed(region_key)), path_length=0)


class Issuer:
    def __init__(self, seed: bytes, certificate: str) -> None:
        self._key = _private_key(seed)
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._rest = certificate.encode() + self._leaf_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def chain_and_key(self, host: Host) -> bytes:
        now = datetime.now(UTC)
        name = x509.IPAddress(host) if isinstance(host, IPv4Address) else x509.DNSName(host)
        leaf = (
            _draft(self._leaf_key, self._key, now - timedelta(days=1), now + _LIFE_OF_LEAF)
            .serial_number(x509.random_serial_number())
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        return leaf.sign(self._key, hashes.SHA256()).public_bytes(_PEM) + self._rest


def _private_key(seed: bytes) -> ec.EllipticCurvePrivateKey:
    # 255 bits, which is below the order of the curve.
    return ec.derive_private_key(int.from_bytes(seed) >> 1 | 1, ec.SECP256R1())


def _fingerprint(key: ec.EllipticCurvePrivateKey) -> bytes:
    return hashlib.sha256(key.public_key().public_numbers().x.to_bytes(32)).digest()[:8]


def _name(key: ec.EllipticCurvePrivateKey) -> x509.Name:
    text = f"Sandlot egress gateway {_fingerprint(key).hex()}"
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _draft(
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    since: datetime,
    until: datetime,
) -> x509.CertificateBuilder:
    """Python 3.13 refuses a certificate that lacks the key identifiers."""
    own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signers = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(_name(key))
        .issuer_name(_name(signer))
        .public_key(key.public_key())
        .not_valid_before(since)
        .not_valid_after(until)
        .add_extension(own, critical=False)
        .add_extension(signers, critical=False)
    )


def _authority(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, path_length: int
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
        _draft(key, signer, *_LIFE_OF_AUTHORITY)
        .serial_number(int.from_bytes(_fingerprint(key)) | 1)
        .add_extension(x509.BasicConstraints(ca=True, path_length=path_length), critical=True)
        .add_extension(signs_certificates, critical=True)
        .sign(signer, hashes.SHA256(), ecdsa_deterministic=True)
    )
    return certificate.public_bytes(_PEM).decode()
