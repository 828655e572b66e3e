"""Has the guest's programs trust the egress gateway's root certificate."""

import os
from contextlib import suppress

from sandlot_guest.connection import DONE_FRAME, Connection

# update-ca-certificates adds the certificates in this folder to every bundle that it makes.
_OWN_FOLDER = b"/usr/local/share/ca-certificates"
_OWN_FILE = _OWN_FOLDER + b"/sandlot.crt"
_BUNDLES = (
    b"/etc/ssl/certs/ca-certificates.crt",
    b"/etc/pki/tls/certs/ca-bundle.crt",
    b"/etc/ssl/ca-bundle.pem",
    b"/etc/ssl/cert.pem",
)
# These point programs that ship their own root certificates at the system's bundle.
_BUNDLE_VARIABLES = (b"SSL_CERT_FILE", b"REQUESTS_CA_BUNDLE", b"CURL_CA_BUNDLE", b"PIP_CERT")


class Trust:
    def __init__(self) -> None:
        self.variables: list[bytes] = []
        self._installed: list[bytes] = []

    def install(self, connection: Connection, fields: list[bytes]) -> None:
        (certificate,) = fields
        # Look for bundles each time, since a template's build may have installed one.
        bundles = [path for path in _BUNDLES if os.path.isfile(path)]
        if [certificate, *bundles] != self._installed:
            with suppress(OSError):
                os.makedirs(_OWN_FOLDER, exist_ok=True)
            for path in (_OWN_FILE, *bundles):
                _append_once(path, certificate)
            self.variables = [b"NODE_EXTRA_CA_CERTS=" + _OWN_FILE]
            self.variables += [
                name + b"=" + path for path in bundles[:1] for name in _BUNDLE_VARIABLES
            ]
            self._installed = [certificate, *bundles]
        connection.send(DONE_FRAME)


def _append_once(path: bytes, certificate: bytes) -> None:
    """Ignores errors, because a full or read-only disk must not fail a start."""
    with suppress(OSError):
        fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o644)
        try:
            if certificate not in (present := os.read(fd, os.fstat(fd).st_size)):
                os.write(fd, (b"" if present[-1:] in b"\n" else b"\n") + certificate)
        finally:
            os.close(fd)
