"""Writes a root certificate in the forms that OpenSSL's folder and Java's keystores want."""

import binascii
import struct

# hashlib would bring OpenSSL into the initramfs.
from _sha1 import sha1  # type: ignore[import-not-found]

_OCTETS, _OID, _UTF8, _BMP, _SEQUENCE, _SET, _EXPLICIT = 0x04, 0x06, 0x0C, 0x1E, 0x30, 0x31, 0xA0
_JKS_MAGIC = b"\xfe\xed\xfe\xed\0\0\0\2"
# A JKS file ends in a hash that begins with its password. Every JDK's `cacerts` has this one.
_JKS_SALT = b"\0c\0h\0a\0n\0g\0e\0i\0t" + b"Mighty Aphrodite"
_JKS_TRUSTED_CERTIFICATE = 2
# The object identifiers of PKCS #12, and the attribute by which Java marks a root as trusted.
_DATA = "2a864886f70d010701"
_CERTIFICATE_BAG = "2a864886f70d010c0a0103"
_X509 = "2a864886f70d01091601"
_FRIENDLY_NAME = "2a864886f70d010914"
_TRUSTED_FOR = "6086480186f966adca7b0101"
_ANY_USE = "551d2500"


def subject_hash(pem: bytes) -> bytes:
    """What `openssl x509 -hash` prints, for a subject that is a plain common name."""
    subject = _members(_members(_der_of(pem))[0])[5]
    oid, name = _members(_members(_members(subject)[0])[0])
    canonical = _der(_SET, _der(_SEQUENCE, oid, _der(_UTF8, _split(name)[0].lower())))
    return b"%08x" % int.from_bytes(sha1(canonical).digest()[:4], "little")


def keystore_with(store: bytes, pem: bytes) -> bytes:
    """Returns a JDK's `cacerts` with the certificate added.

    A file that has a password of its own, or that is no keystore, is returned as it is.
    """
    if (certificate := _der_of(pem)) in store:
        return store
    alias = b"sandlot-" + subject_hash(pem)
    add = _add_to_jks if store.startswith(_JKS_MAGIC) else _add_to_pkcs12
    try:
        return add(store, alias, certificate)
    except (ValueError, IndexError, struct.error):
        return store


def _add_to_jks(store: bytes, alias: bytes, certificate: bytes) -> bytes:
    if sha1(_JKS_SALT + store[:-20]).digest() != store[-20:]:
        raise ValueError
    (count,) = struct.unpack_from("!I", store, len(_JKS_MAGIC))
    entry = struct.pack("!IH", _JKS_TRUSTED_CERTIFICATE, len(alias)) + alias
    entry += struct.pack("!QH5sI", 0, 5, b"X.509", len(certificate)) + certificate
    body = _JKS_MAGIC + struct.pack("!I", count + 1) + store[len(_JKS_MAGIC) + 4 : -20] + entry
    return body + bytes(sha1(_JKS_SALT + body).digest())


def _add_to_pkcs12(store: bytes, alias: bytes, certificate: bytes) -> bytes:
    """The format since Java 18. With a password, the file would have a third member."""
    version, content = _members(store)
    kind, wrapped = _members(content)
    if kind != _oid(_DATA):
        raise ValueError
    safes = _members(_split(_members(wrapped)[0])[0])
    name = b"".join(b"\0%c" % letter for letter in alias)
    bag = _der(
        _SEQUENCE,
        _oid(_CERTIFICATE_BAG),
        _der(_EXPLICIT, _typed(_X509, certificate)),
        _der(
            _SET,
            _der(_SEQUENCE, _oid(_TRUSTED_FOR), _der(_SET, _oid(_ANY_USE))),
            _der(_SEQUENCE, _oid(_FRIENDLY_NAME), _der(_SET, _der(_BMP, name))),
        ),
    )
    safes.append(_typed(_DATA, _der(_SEQUENCE, bag)))
    return _der(_SEQUENCE, version, _typed(_DATA, _der(_SEQUENCE, *safes)))


def _der_of(pem: bytes) -> bytes:
    return binascii.a2b_base64(pem.split(b"-----")[2])


def _typed(oid: str, content: bytes) -> bytes:
    return _der(_SEQUENCE, _oid(oid), _der(_EXPLICIT, _der(_OCTETS, content)))


def _oid(digits: str) -> bytes:
    return _der(_OID, bytes.fromhex(digits))


def _der(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    size = len(content).to_bytes(4).lstrip(b"\0")
    head = [tag, len(content)] if len(content) < 128 else [tag, 128 + len(size), *size]
    return bytes(head) + content


def _split(data: bytes) -> tuple[bytes, int]:
    """The content of the first DER value, and where that value ends."""
    start = 2 + max(data[1] - 128, 0)
    end = start + (int.from_bytes(data[2:start]) if start > 2 else data[1])
    if end > len(data) or data[1] == 128:
        raise ValueError
    return data[start:end], end


def _members(value: bytes) -> list[bytes]:
    members: list[bytes] = []
    rest = _split(value)[0]
    while rest:
        # No value that is read here has many, and a damaged file must not keep the agent busy.
        if len(members) > 64:
            raise ValueError
        end = _split(rest)[1]
        members.append(rest[:end])
        rest = rest[end:]
    return members
