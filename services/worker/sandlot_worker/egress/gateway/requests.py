"""Validates a guest's HTTP request, and builds the request that goes upstream. No I/O."""

import base64
import re
from collections.abc import Mapping, Sequence

import h11

from sandlot_shared.domain.egress.entries import Host, parse_host
from sandlot_shared.protocol.wire import Injection

Headers = list[tuple[bytes, bytes]]

SHORT_BODY = "the request's body is shorter than its Content-Length"

_HOST = re.compile(rb"([A-Za-z0-9._-]+)(?::([0-9]{1,5}))?")
# A server that ignored the body of such a request would read it as the next request, which was
# never checked.
_USUALLY_WITHOUT_BODY = (b"GET", b"HEAD", b"OPTIONS", b"DELETE", b"TRACE")
_NOT_PASSED_ON = (
    *(b"connection", b"upgrade", b"http2-settings"),
    # Some servers route by these in place of Host.
    *(b"forwarded", b"x-forwarded-host", b"x-forwarded-server", b"x-host", b"x-http-host-override"),
)
_PSEUDO_HEADERS = {b":method", b":scheme", b":authority", b":path"}
_ONLY_IN_HTTP1 = (
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"transfer-encoding",
    b"upgrade",
)


class InvalidRequest(Exception):
    """A request that no policy allows. The message names the rule that it breaks."""


def host_of(request: h11.Request, port: int) -> Host:
    """Validates the request and returns its Host.

    h11 has already rejected two Hosts, two lengths, and every transfer coding but chunked.
    """
    fields = dict(request.headers)
    if request.method.upper() == b"CONNECT":
        raise InvalidRequest("CONNECT is refused")
    if not request.target.startswith(b"/") and (request.method, request.target) != (
        b"OPTIONS",
        b"*",
    ):
        raise InvalidRequest("a request's target must be a path")
    if request.http_version not in (b"1.0", b"1.1"):
        raise InvalidRequest("that version of HTTP is not known")
    if b"transfer-encoding" in fields and (
        b"content-length" in fields or request.http_version == b"1.0"
    ):
        raise InvalidRequest("the request's framing is ambiguous")
    written = _HOST.fullmatch(fields.get(b"host", b""))
    host = parse_host(written[1].decode()) if written else None
    if written is None or host is None:
        raise InvalidRequest("a request needs one valid Host")
    if written[2] and int(written[2]) != port:
        raise InvalidRequest("the Host's port is not the connection's")
    return host


def content_length(request: h11.Request) -> int:
    return int(dict(request.headers).get(b"content-length", 0))


def secret_headers(injections: Sequence[Injection], secrets: Mapping[str, str]) -> Headers:
    headers = []
    for injection in injections:
        if (value := secrets.get(injection.secret)) is None:
            raise InvalidRequest(f"the secret {injection.secret} does not exist")
        if injection.basic_user is not None:
            value = "Basic " + base64.b64encode(f"{injection.basic_user}:{value}".encode()).decode()
        headers.append((injection.header.encode(), (injection.prefix + value).encode()))
    return headers


def for_upstream(request: h11.Request, secrets: Headers) -> h11.Request:
    if secrets and request.method.upper() in (b"TRACE", b"TRACK"):
        raise InvalidRequest("TRACE would show the secret")
    fields = dict(request.headers)
    left_out = {*_NOT_PASSED_ON, *(name.lower() for name, _ in secrets)}
    headers = [each for each in request.headers.raw_items() if each[0].lower() not in left_out]
    has_body = b"transfer-encoding" in fields or content_length(request) > 0
    if has_body and request.method.upper() in _USUALLY_WITHOUT_BODY:
        headers.append((b"Connection", b"close"))
    # Only WebSocket may upgrade. After an upgrade to HTTP/2, say, requests would pass unchecked.
    elif fields.get(b"upgrade", b"").lower() == b"websocket":
        headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return h11.Request(method=request.method, target=request.target, headers=headers + secrets)


def from_http2(
    fields: Sequence[tuple[bytes, bytes]], *, has_body: bool
) -> tuple[h11.Request, bytes]:
    """Returns the same request in HTTP/1, and its scheme.

    Many servers pass a request on in HTTP/1, so it must be unambiguous there too.
    """
    fields = [(name.lower(), value.strip(b" \t")) for name, value in fields]
    pseudo = {name: value for name, value in fields if name.startswith(b":")}
    # A pseudo-header that is repeated or comes late is left among these, where h11 rejects it.
    headers = [each for each in fields[len(pseudo) :] if each[0] != b"host"]
    if pseudo.get(b":method") == b"CONNECT":
        raise InvalidRequest("CONNECT is refused")
    hosts = [value for name, value in fields if name in (b":authority", b"host")]
    if len({host.lower() for host in hosts}) != 1:
        raise InvalidRequest("a request needs one valid Host, the same as its :authority")
    if pseudo.keys() - _PSEUDO_HEADERS or pseudo.get(b":scheme") not in (b"http", b"https"):
        raise InvalidRequest("not valid HTTP/2: an unknown scheme or pseudo-header")
    for name, _ in headers:
        if name in _ONLY_IN_HTTP1:
            raise InvalidRequest(f"not valid HTTP/2: the header {name.decode()}")
    try:
        request = h11.Request(
            method=pseudo.get(b":method", b""),
            target=pseudo.get(b":path", b""),
            headers=[(b"host", hosts[0]), *headers],
        )
    except h11.LocalProtocolError:
        # h11's message quotes the request. That may hold secrets, which must not reach an event.
        raise InvalidRequest("not valid HTTP/2: a malformed method, path or header") from None
    if content_length(request) and not has_body:
        raise InvalidRequest(SHORT_BODY)
    return request, pseudo[b":scheme"]


def to_http2(request: h11.Request, scheme: bytes, secrets: Headers) -> Headers:
    """The header block that goes upstream for a request from `from_http2`."""
    (_, authority), *headers = for_upstream(request, secrets).headers
    return [
        (b":method", request.method),
        (b":scheme", scheme),
        (b":authority", authority),
        (b":path", request.target),
        *(each for each in headers if each[0] not in _ONLY_IN_HTTP1),
    ]
