"""Rewrites headers so that the sandbox's server sees itself at `localhost`, as behind `ssh -L`.

Many development servers refuse any other host.
"""

import re
from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]

KEY_HEADER = b"x-sandlot-key"

_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade")
_NOT_FOR_THE_SERVER = (*_HOP_BY_HOP, b"host", b"expect", b"x-forwarded-host", KEY_HEADER)
_NOT_FOR_THE_CLIENT = (*_HOP_BY_HOP, b"transfer-encoding", b"date")
# A cookie's Domain is removed, or one sandbox could set cookies for all the others.
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


class HeaderRewriter:
    def __init__(self, outside_origin: bytes, port: int, host: str | None = None) -> None:
        self._outside = outside_origin
        self._port = port
        self._host = (host or "localhost:{port}").replace("{port}", str(port)).encode()
        self._inside = b"http://" + self._host

    def for_server(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        passed = [(b"host", self._host)]
        for name, value in headers:
            # Other origins are left alone, so that the server can still refuse cross-site requests.
            if name in (b"origin", b"referer"):
                value = _replace_origin(value, self._outside, self._inside)
            if name not in _NOT_FOR_THE_SERVER:
                passed.append((name, value))
        return passed

    def for_client(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        passed = []
        for name, value in headers:
            if name == b"location":
                for inside in (self._inside, b"http://127.0.0.1:%d" % self._port):
                    value = _replace_origin(value, inside, self._outside)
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
