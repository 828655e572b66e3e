"""The server sees itself at `localhost`, as behind `ssh -L`. Development servers insist on that."""

import re
from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]

KEY_HEADER = b"x-sandlot-key"

_OF_ONE_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade")
_NOT_FOR_THE_SERVER = (*_OF_ONE_HOP, b"host", b"expect", b"x-forwarded-host", KEY_HEADER)
_NOT_FOR_THE_CLIENT = (*_OF_ONE_HOP, b"transfer-encoding", b"date")
# With it, one sandbox could set cookies for all the others.
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)


class Translation:
    def __init__(self, outside_origin: bytes, port: int, host: str | None = None) -> None:
        self._outside = outside_origin
        self._port = port
        self._host = (host or "localhost:{port}").replace("{port}", str(port)).encode()
        self._inside = b"http://" + self._host

    def for_server(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        passed = [(b"host", self._host)]
        for name, value in headers:
            # Any other origin stays, so that the server can still refuse another site's request.
            if name in (b"origin", b"referer"):
                value = _moved(value, self._outside, self._inside)
            if name not in _NOT_FOR_THE_SERVER:
                passed.append((name, value))
        return passed

    def for_client(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        passed = []
        for name, value in headers:
            if name == b"location":
                for inside in (self._inside, b"http://127.0.0.1:%d" % self._port):
                    value = _moved(value, inside, self._outside)
            elif name == b"set-cookie":
                value = _COOKIE_DOMAIN.sub(b"", value)
            if name not in _NOT_FOR_THE_CLIENT:
                passed.append((name, value))
        if not any(name == b"referrer-policy" for name, _ in passed):
            # A link's host holds its token.
            passed.append((b"referrer-policy", b"same-origin"))
        return passed


def _moved(url: bytes, old: bytes, new: bytes) -> bytes:
    return new + url[len(old) :] if url == old or url.startswith(old + b"/") else url
