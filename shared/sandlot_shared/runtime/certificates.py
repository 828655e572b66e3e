"""The certificate and key with which the api serves TLS."""

import os
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import ip_address
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sandlot_shared.runtime.settings import SettingsError

_MAX_FILE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class ServerCertificate:
    chain: list[x509.Certificate]
    key_pem: bytes = field(repr=False)

    @classmethod
    def read(cls, certificate_file: str | None, key_file: str | None) -> Self:
        """Raises `SettingsError`, which names the file and what is wrong with it."""
        if not (certificate_file and key_file):
            raise SettingsError(
                "TLS needs both SANDLOT_TLS_CERT_FILE and SANDLOT_TLS_KEY_FILE "
                "(--tls-cert and --tls-key)"
            )
        chain = read_certificates(certificate_file)
        try:
            key = serialization.load_pem_private_key(_read(key_file), None)
        except TypeError:
            raise SettingsError(f"the TLS key {key_file} has a passphrase; remove that") from None
        except (ValueError, UnsupportedAlgorithm):
            raise SettingsError(f"{key_file} holds no private key in PEM format") from None
        if key.public_key() != chain[0].public_key():
            raise SettingsError(
                f"{key_file} is not the key of the first certificate in {certificate_file}"
            )
        return cls(chain, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))

    @property
    def pem(self) -> bytes:
        return as_pem(self.chain) + self.key_pem

    def date_problem(self) -> str | None:
        since, until = self.chain[0].not_valid_before_utc, self.chain[0].not_valid_after_utc
        if since <= datetime.now(UTC) <= until:
            return None
        return f"is valid only from {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC"

    def hosts(self) -> list[str]:
        """The names, and then the addresses, that it is valid for. Wildcards are left out."""
        try:
            extension = self.chain[0].extensions.get_extension_for_class(
                x509.SubjectAlternativeName
            )
        except x509.ExtensionNotFound:
            return []
        names = extension.value.get_values_for_type(x509.DNSName)
        addresses = extension.value.get_values_for_type(x509.IPAddress)
        return [*(each.lower() for each in names if "*" not in each), *map(str, addresses)]

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(self.pem)
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            except ssl.SSLError as error:
                raise SettingsError(f"OpenSSL refuses the certificate: {error.reason}") from None
        return context


def read_certificates(path: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path))
    except ValueError:
        raise SettingsError(f"{path} holds no certificate in PEM format") from None


def as_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates)


def subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _read(path: str) -> bytes:
    try:
        # Without O_NONBLOCK, a pipe that nobody writes to would hang the process.
        with open(
            path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
        ) as file:
            content = file.read(_MAX_FILE_BYTES + 1) or b""
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise SettingsError(f"{path} is over 1 MiB, so it is no certificate or key")
    return content
