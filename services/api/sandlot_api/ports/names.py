"""A port's host is `<port>-<sandbox>.<domain>`, and a link's has `-<token>` after the sandbox.

The token is in the name because a page's assets and sockets keep the name, where they would lose
a query, and because a browser may give an iframe no cookies.
"""

import base64
import hmac
import re
from typing import NamedTuple

from sandlot_shared import keys

_LABEL = re.compile(r"([1-9][0-9]{0,4})-(sb[a-z0-9]+)(?:-([a-z2-7]{21}))?")
# With the longest id, a label has room for no more.
_SIGNATURE_BYTES = 9


class PortName(NamedTuple):
    port: int
    sandbox_id: str
    token: str | None = None

    def host(self, domain: str) -> str:
        return "-".join(str(part) for part in self if part) + f".{domain}"


def parse(host: str, domain: str) -> PortName | None:
    label, _, rest = host.lower().partition(":")[0].removesuffix(".").partition(".")
    if rest == domain and (found := _LABEL.fullmatch(label)) and int(found[1]) < 2**16:
        return PortName(int(found[1]), found[2], found[3])
    return None


def signed(key: bytes, name: PortName, expires_at_s: int) -> PortName:
    claim = f"{name.port} {name.sandbox_id} {expires_at_s}".encode()
    signature = hmac.digest(keys.derive(key, "port-link"), claim, "sha256")[:_SIGNATURE_BYTES]
    token = base64.b32encode(expires_at_s.to_bytes(4) + signature)
    return name._replace(token=token.decode().rstrip("=").lower())


def expiry_of(key: bytes, name: PortName) -> int | None:
    """None unless the token is one of ours, for this very port."""
    if name.token is None:
        return None
    expires_at_s = int.from_bytes(base64.b32decode(name.token.upper() + "===")[:4])
    genuine = hmac.compare_digest(name.token, signed(key, name, expires_at_s).token or "")
    return expires_at_s if genuine else None
