"""The host names of ports: `<port>-<sandbox>.<domain>`, with `-<token>` after the id for a link.

The token is in the host name because a page's assets and sockets keep the host but lose a query,
and because a browser may give an iframe no cookies.
"""

import base64
import re
import secrets
from typing import NamedTuple

_LABEL = re.compile(r"([1-9][0-9]{0,4})-(sb[a-z0-9]+)(?:-([a-z2-7]{21}))?")
_API_PORT = re.compile(r":[0-9]{0,5}$")
# With the longest sandbox id, a DNS label has no room for a longer token.
_TOKEN_BYTES = 13


class PortName(NamedTuple):
    port: int
    sandbox_id: str
    token: str | None = None

    def host(self, domain: str) -> str:
        return "-".join(str(part) for part in self if part) + f".{domain}"


def parse(host: str, domain: str) -> PortName | None:
    name = _API_PORT.sub("", host.lower())
    label, _, rest = name.removesuffix(".").partition(".")
    if rest == domain and (found := _LABEL.fullmatch(label)) and int(found[1]) < 2**16:
        return PortName(int(found[1]), found[2], found[3])
    return None


def new_token() -> str:
    return base64.b32encode(secrets.token_bytes(_TOKEN_BYTES)).decode().rstrip("=").lower()
