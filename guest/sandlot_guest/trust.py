"""Has the guest's programs trust the egress gateway's root certificate."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from sandlot_guest import certificates, logins, system_files
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.linux import is_on_root_disk

# update-ca-certificates adds the certificates in this folder to every bundle that it makes.
_OWN_FILE = b"/usr/local/share/ca-certificates/sandlot.crt"
# The same for Fedora and its kin, SUSE and Arch.
_OTHER_SOURCES = (
    b"/etc/pki/ca-trust/source/anchors",
    b"/etc/pki/trust/anchors",
    b"/etc/ca-certificates/trust-source/anchors",
)
_CERTIFICATES = b"/etc/ssl/certs"
_BUNDLES = (
    _CERTIFICATES + b"/ca-certificates.crt",
    b"/etc/pki/tls/certs/ca-bundle.crt",
    b"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    b"/etc/ssl/ca-bundle.pem",
    b"/etc/ssl/cert.pem",
)
# These point programs that ship their own root certificates at the system's bundle.
_BUNDLE_VARIABLES = (
    *(b"SSL_CERT_FILE", b"REQUESTS_CA_BUNDLE", b"CURL_CA_BUNDLE", b"PIP_CERT"),
    b"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)
_ADDITION_VARIABLES = (b"NODE_EXTRA_CA_CERTS", b"DENO_CERT")
# The folders that JDKs are unpacked in: the system's, and those in a user's home.
_JDK_PARENTS = (b"/usr/lib/jvm", b"/usr/java", b"/usr/local", b"/opt", b"/opt/java")
_JDK_PARENTS_AT_HOME = (b"", b"/.sdkman/candidates/java", b"/.gradle/jdks")
_MAX_NAMES = 128
_CPU_S_BETWEEN_LOOKS = 0.25


def provide_bundle(public_roots: bytes) -> None:
    """Gives an image that has no bundle the usual roots.

    A bundle of the gateway's root alone would not do: the variables make it replace a program's own
    roots, and the gateway leaves many connections unopened.
    """
    if not any(map(os.path.isfile, _BUNDLES)):
        with suppress(OSError):
            os.makedirs(_CERTIFICATES, exist_ok=True)
        system_files.edit(_BUNDLES[0], lambda _: public_roots)


class Trust:
    def __init__(self) -> None:
        self.variables: list[bytes] = []
        self._template_variables: list[bytes] = []
        self._certificate = b""
        self._bundles: list[bytes] = []
        self._keystores: set[object] = set()
        self._next_look_at_cpu_s = 0.0

    def install(self, connection: Connection, fields: list[bytes]) -> None:
        (certificate,) = fields
        # Look for bundles each time, since a template's build may have installed one.
        bundles = [path for path in _BUNDLES if os.path.isfile(path)]
        if (certificate, bundles) != (self._certificate, self._bundles):
            self._certificate, self._bundles = certificate, bundles
            self._keystores.clear()
            self._add_to_system()
            self._add_to_jdks()
        connection.send(DONE_FRAME)

    def find_jdks_by(self, template_variables: list[bytes]) -> None:
        self._template_variables = template_variables
        self._add_to_jdks()

    def look_for_new_jdks(self) -> None:
        """Call when a command has exited. Only one that did some work can have installed a JDK."""
        times = os.times()
        if (cpu_s := times.children_user + times.children_system) >= self._next_look_at_cpu_s:
            self._next_look_at_cpu_s = cpu_s + _CPU_S_BETWEEN_LOOKS
            self._add_to_jdks()

    def _add_to_jdks(self) -> None:
        """Java reads no variable for this but JAVA_TOOL_OPTIONS, which it announces on stderr."""
        if not self._certificate:
            return
        add = partial(certificates.keystore_with, pem=self._certificate)
        for home in self._possible_java_homes():
            for path in (home + b"/lib/security/cacerts", home + b"/jre/lib/security/cacerts"):
                if is_on_root_disk(path) and system_files.version(path) not in self._keystores:
                    system_files.edit(path, add)
                    self._keystores.add(system_files.version(path))

    def _add_to_system(self) -> None:
        for folder in (os.path.dirname(_OWN_FILE), _CERTIFICATES):
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
        sources = [folder + b"/sandlot.crt" for folder in _OTHER_SOURCES]
        for path in (_OWN_FILE, *sources, *self._bundles):
            system_files.edit(path, self._with_certificate)
        # OpenSSL finds a root by its hash, and Debian fills Java's keystore from the .pem files.
        for name in (b"sandlot.pem", certificates.subject_hash(self._certificate) + b".0"):
            with suppress(OSError):
                os.symlink(_OWN_FILE, _CERTIFICATES + b"/" + name)
        self.variables = [name + b"=" + _OWN_FILE for name in _ADDITION_VARIABLES]
        for path in self._bundles[:1]:
            self.variables += [name + b"=" + path for name in _BUNDLE_VARIABLES]
        logins.set_trust_variables(self.variables)

    def _with_certificate(self, text: bytes) -> bytes:
        return text if self._certificate in text else system_files.appended(text, self._certificate)

    def _possible_java_homes(self) -> Iterator[bytes]:
        for variable in self._template_variables:
            name, _, value = variable.partition(b"=")
            if name == b"JAVA_HOME":
                yield value
            elif name == b"PATH":
                for folder in value.split(b":"):
                    if is_on_root_disk(folder + b"/java"):
                        yield os.path.realpath(folder + b"/java").removesuffix(b"/bin/java")
        parents = list(_JDK_PARENTS)
        for home in (b"/root", *_children(b"/home")):
            parents += [home + below for below in _JDK_PARENTS_AT_HOME]
        for parent in parents:
            yield from _children(parent)


def _children(folder: bytes) -> list[bytes]:
    if is_on_root_disk(folder):
        with suppress(OSError), os.scandir(folder) as entries:
            first = islice(entries, _MAX_NAMES)
            return [entry.path for entry in first if not entry.is_file(follow_symlinks=False)]
    return []
