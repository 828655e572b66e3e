"""Rewrites headers so that the sandbox's server sees itself at `localhost`, as behind `ssh -L`.

Many development servers refuse any other host. The visitor's address is in X-Forwarded-Host and
X-Forwarded-Proto.
"""

import re
from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]

KEY_HEADER = b"x-sandlot-key"

_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade")
_NOT_FOR_THE_SERVER = (*_HOP_BY_HOP, b"host", b"expect", KEY_HEADER)
# A server builds its URLs from these, so a visitor may set none. CGI and WSGI read `_` as `-`.
_FORWARDED = re.compile(
    rb"forwarded|x.forwarded.(host|server|port|prefix|proto|protocol|scheme|ssl)"
)
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_NOT_FOR_THE_CLIENT = (*_HOP_BY_HOP, b"transfer-encoding", b"date")
# A cookie's Domain is removed, or one sandbox could set cookies for all the others.
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


class HeaderRewriter:
    def __init__(self, outside_origin: bytes, port: int, host: str | None = None) -> None:
        self._outside = outside_origin
        self._port = port
        self._host = (host or "localhost:{port}").replace("{port}", str(port)).encode()
        self._inside = b"http://" + self._host

    def for_server(self, method: str, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        passed, forwarded = [(b"host", self._host)], self._outside
        for name, value in headers:
            # A CSRF check compares the Origin with Host in Django, and with X-Forwarded-Host in
            # Rails and Next.js. A page's own request passes both only if all three agree.
            if (name, value) == (b"origin", self._outside) and method not in _SAFE_METHODS:
                forwarded = self._inside
            # Other origins are left alone, so that the server can still refuse cross-site requests.
            if name in (b"origin", b"referer"):
                value = _replace_origin(value, self._outside, self._inside)
            if name not in _NOT_FOR_THE_SERVER and not _FORWARDED.fullmatch(name):
                passed.append((name, value))
        scheme, _, host = forwarded.partition(b"://")
        return [*passed, (b"x-forwarded-host", host), (b"x-forwarded-proto", scheme)]

    def for_client(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        passed = []
        for name, value in headers:
            if name == b"location":
                # Some servers take the scheme from X-Forwarded-Proto, and the host from Host.
                for host in (self._host, b"127.0.0.1:%d" % self._port):
                    for scheme in (b"http://", b"https://"):
                        value = _replace_origin(value, scheme + host, self._outside)
            elif name == b"set-cookie":
                value = _COOKIE_DOMAIN.sub(b"", value)
            if name not in _NOT_FOR_THE_CLIENT:
                passed.append((name, value))
        if not any(name == b"referrer-policy" for name, _ in passed):
            # A link's host name holds its token, which must not leak to other sites.
            passed.append((b"referrer-policy", b"same-origin"))
        return passed


def _replace_origin(url: bytes, old: bytes, new: bytes) -> bytes:
    return new + url[len(old) :] if url == old or url.startswith(old + b"/") else url
