"""Hands the operator's certificate to the api, which runs as a user that cannot read it."""

import os
from contextlib import suppress

from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.processes import API_USER
from sandlot_cli.stack.state.runtime import Runtime, TlsFiles
from sandlot_shared.runtime.certificates import ServerCertificate, as_pem, read_certificates
from sandlot_shared.runtime.settings import SettingsError

_KEPT_CERTIFICATES = 8
_LOOPBACK = ("127.0.0.1", "::1")


def check(files: TlsFiles) -> ServerCertificate:
    """Raises `SettingsError` unless the api can serve it."""
    certificate = ServerCertificate.read(files.certificate, files.key)
    if problem := certificate.date_problem():
        raise SettingsError(f"the certificate {files.certificate} {problem}")
    certificate.context()
    if files.authority:
        read_certificates(files.authority)
    return certificate


def host_in_url(files: TlsFiles, address: str) -> str:
    """A name for the api's address that the certificate covers, if it covers any."""
    hosts = check(files).hosts()
    if address in hosts or not hosts:
        return address
    return "localhost" if address in _LOOPBACK and "localhost" in hosts else hosts[0]


def publish(runtime: Runtime, files: TlsFiles) -> None:
    """Writes what local clients are to trust, and then the api's copy."""
    certificate = check(files)
    trusted = read_certificates(files.authority) if files.authority else certificate.chain
    # The api serves the earlier certificate for a moment longer, so clients keep trusting that.
    with suppress(SettingsError):
        earlier = read_certificates(str(runtime.ca_file))
        trusted = trusted + [each for each in earlier if each not in trusted][:_KEPT_CERTIFICATES]
    write_file(runtime.ca_file, as_pem(trusted), 0o644)
    write_file(runtime.api_certificate, certificate.pem, owner=API_USER)


def version_of(files: TlsFiles) -> list[tuple[int, int]]:
    """Changes whenever a file is written or replaced."""
    paths = filter(None, (files.certificate, files.key, files.authority))
    return [(each.st_ino, each.st_ctime_ns) for each in map(os.stat, paths)]
