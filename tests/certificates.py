"""A private CA, and servers' certificates from it."""

import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sandlot_cli.stack.host.files import write_file
from sandlot_shared.runtime import authority, keys
from sandlot_shared.runtime.certificates import subject_name


class PrivateCa:
    def __init__(self, folder):
        self._key = authority.private_key(keys.new_key())
        self.file = write_file(folder / "ca.pem", authority.ca_certificate(self._key, self._key, 0))
        self.cert_file, self.key_file = folder / "cert.pem", folder / "key.pem"
        self.context = ssl.create_default_context(cafile=self.file)

    def issue(self, *hosts, days=1):
        """Replaces the two files, and returns the certificate as a client would see it."""
        key, now = authority.private_key(keys.new_key()), datetime.now(UTC)
        certificate = (
            authority.builder(key, self._key, now - timedelta(9), now + timedelta(days))
            .serial_number(x509.random_serial_number())
            .add_extension(x509.SubjectAlternativeName(map(subject_name, hosts)), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        write_file(self.cert_file, certificate.public_bytes(Encoding.PEM))
        write_file(
            self.key_file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        )
        return certificate.public_bytes(Encoding.DER)
