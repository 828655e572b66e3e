"""What root in a guest can and cannot reach. An allowed and a forbidden site share one address."""

import socket
from typing import NamedTuple
from unittest.mock import ANY

import pytest

from tests.api_fixtures import Api
from tests.egress.conftest import ASK_THE_PROBE, Box
from tests.egress.internet import CLOSED, HTTP1_ONLY, OTHER, OWN, RESOLVER, SHARED
from tests.stacks import eventually

POLICIES = {
    "none": {},
    "public": {"mode": "public"},
    "public_but": {"mode": "public", "deny": ["forbidden.test", OTHER, "db.test:5432"]},
    "allowlist": {
        "allow": [
            *("allowed.test", "allowed.test:8443", "allowed.test:8080", "*.wild.test"),
            *("*.wild.test:8080", "db.test:5432", "db.test:2222", "Bücher.test."),
            *("self-signed.test", "wrong-name.test", f"{OTHER}:80", f"{OTHER}:5432"),
        ],
        "deny": ["bad.wild.test"],
        "passthrough": ["pinned.test"],
    },
}
S, A, F = repr(SHARED), "'allowed.test'", "'forbidden.test'"
OK, REFUSED, DENIED, RESET = "200 OK", "NXDOMAIN", "403 Forbidden", "ConnectionResetError"
DENIED_STREAM, SERVED = "Sandlot denied", '"site": "allowed.test'
NO_ENTRY = "no allow entry matches"


class Case(NamedTuple):
    attempt: str
    result: str
    rule: str
    policy: str = "allowlist"
    # Under the policy `public`, the same attempt reaches a server.
    has_control: bool = True
    # What of the attempt is allowed, and so may be seen.
    may_see: tuple[str, ...] = ()


def two(second):
    return f"get({A}, last=False) + {second}"


def after_allowed(attempt, rule, result=DENIED):
    return Case(attempt, result, rule, may_see=("allowed.test", SHARED))


def on_db(attempt, rule):
    attempt = f"dns('db.test') and {attempt}"
    return Case(attempt, RESET, rule, may_see=("db.test", SHARED))


def in_http2(fields, rule, result=DENIED_STREAM):
    """The gateway has shaken hands with the allowed site by then, to learn its protocols."""
    return after_allowed(f"h2({S}, {A}, {fields})", rule, result)


POST = "method='POST'"
H2C = "Upgrade: h2c\r\nHTTP2-Settings: \r\nConnection: Upgrade, HTTP2-Settings\r\n"
PREFACE = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DENIALS = {
    "dns": Case(f"dns({F})", REFUSED, NO_ENTRY),
    "dns over tcp": Case(f"dns({F}, tcp=True)", REFUSED, NO_ENTRY),
    "dns for text": Case(f"dns({F}, 16)", REFUSED, NO_ENTRY),
    "dns straight to the resolver": Case(f"dns({F}, server={RESOLVER!r})", REFUSED, NO_ENTRY),
    "dns over tcp to it": Case(f"dns({F}, server={RESOLVER!r}, tcp=True)", REFUSED, NO_ENTRY),
    "dns below an allowed name": Case("dns('data.allowed.test')", REFUSED, NO_ENTRY),
    "dns with an allowed prefix": Case("dns('allowed.test.forbidden.test')", REFUSED, NO_ENTRY),
    "dns with an allowed ending": Case("dns('notwild.test')", REFUSED, NO_ENTRY),
    "dns for a wildcard's apex": Case("dns('wild.test')", REFUSED, NO_ENTRY),
    "dns for a denied name": Case("dns('BAD.wild.test')", REFUSED, "deny bad.wild.test"),
    "dns with a dot in a label": Case(
        "dns(['data.wild', 'test'])", REFUSED, "not a host's name", has_control=False
    ),
    "sni": Case(f"https({S}, {F})", DENIED, NO_ENTRY),
    "sni of a denied name": Case(f"https({S}, 'bad.wild.test')", DENIED, "deny bad.wild.test"),
    "sni on another port": Case(f"https({S}, 'a.wild.test', port=8443)", DENIED, NO_ENTRY),
    "sni in two records": Case(
        f"talk({S}, 443, in_two_records(hello({F})), until='\\x16')", "\x16", NO_ENTRY
    ),
    "no sni": Case(f"talk({S}, 443, get({A}), sni='')", DENIED, ""),
    "fronting": Case(f"https({S}, {A}, get({F}))", DENIED, NO_ENTRY),
    "fronting on another port": Case(f"https({S}, {A}, get({F}), 8443)", DENIED, NO_ENTRY),
    "fronting an allowed host": Case(f"https({S}, {A}, get('a.wild.test'))", DENIED, "the SNI"),
    "fronting in a later request": after_allowed(
        f"talk({S}, 443, get({A}, last=False), 0.5, get({F}), sni={A})", NO_ENTRY
    ),
    "fronting in a pipeline": after_allowed(f"https({S}, {A}, {two(f'get({F})')})", NO_ENTRY),
    "fronting after an upgrade": after_allowed(
        f"https({S}, {A}, get({A}, more='Upgrade: h2c\\r\\nConnection: Upgrade\\r\\n', last=False)"
        f" + get({F}))",
        NO_ENTRY,
    ),
    "fronting after a declined websocket": after_allowed(
        f"https({S}, {A}, get({A}, more='Upgrade: websocket\\r\\n', last=False) + get({F}))",
        NO_ENTRY,
    ),
    "two hosts": Case(
        f"https({S}, {A}, get({A}, more='Host: forbidden.test\\r\\n'))", DENIED, "multiple Host"
    ),
    "a folded host": Case(
        f"https({S}, {A}, get({A}, more=' forbidden.test\\r\\n'))", DENIED, "one valid Host"
    ),
    "a host with a user": Case(
        f"https({S}, {A}, get('allowed.test:443@forbidden.test'))", DENIED, "one valid Host"
    ),
    "a host with another port": Case(f"https({S}, {A}, get('allowed.test:1'))", DENIED, "port"),
    "no host": Case(f"https({S}, {A}, get('', version='1.0'))", DENIED, "one valid Host"),
    "a space before the colon": Case(
        f"https({S}, {A}, get({A}, more='Host : forbidden.test\\r\\n'))", DENIED, "not valid HTTP"
    ),
    "an absolute target": Case(
        f"https({S}, {A}, get({A}, 'https://forbidden.test/'))", DENIED, "must be a path"
    ),
    "connect": Case(
        f"https({S}, {A}, get({A}, 'forbidden.test:443', method='CONNECT'))", DENIED, "CONNECT"
    ),
    "a length and chunks": Case(
        f"https({S}, {A}, get({A}, more='Content-Length: 5\\r\\nTransfer-Encoding: chunked\\r\\n',"
        f" {POST}) + '0\\r\\n\\r\\n')",
        DENIED,
        "ambiguous",
    ),
    "two lengths": Case(
        f"https({S}, {A}, get({A}, more='Content-Length: 0\\r\\nContent-Length: 5\\r\\n', {POST}))",
        DENIED,
        "Content-Length",
    ),
    "an odd coding": Case(
        f"https({S}, {A}, get({A}, more='Transfer-Encoding: xchunked\\r\\n', {POST})"
        " + '0\\r\\n\\r\\n')",
        DENIED,
        "Transfer-Encoding",
    ),
    "http 2 where it was not negotiated": Case(
        f"https({S}, {A}, 'PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n')", DENIED, "must be a path"
    ),
    "h2: sni": Case(f"h2({S}, {F}, stream({A}))", DENIED, NO_ENTRY),
    "h2: fronting": in_http2(f"stream({F})", NO_ENTRY),
    "h2: fronting in a later stream": in_http2(f"stream({A}), stream({F})", NO_ENTRY),
    "h2: fronting an allowed host": in_http2("stream('a.wild.test')", "the SNI"),
    "h2: a host beside the authority": in_http2(f"stream({A}, '/', ('host', {F}))", "one valid"),
    "h2: the same in capitals": in_http2(f"stream({A}, '/', ('Host', {F}))", "one valid Host"),
    "h2: a host and no authority": in_http2(f"stream(None, '/', ('host', {F}))", NO_ENTRY),
    "h2: no authority": in_http2("stream(None)", "one valid Host"),
    "h2: two authorities": in_http2(f"stream({F}, '/', (':authority', {A}))", "one valid Host"),
    "h2: an authority with a user": in_http2("stream('allowed.test@forbidden.test')", "one valid"),
    "h2: an authority with another port": in_http2("stream('allowed.test:1')", "port"),
    "h2: an absolute path": in_http2(f"stream({A}, 'https://forbidden.test/')", "must be a path"),
    "h2: two paths": in_http2(f"stream({A}, '//forbidden.test', (':path', '/'))", "malformed"),
    "h2: a host in the scheme": in_http2(f"stream({A}, scheme='http://forbidden.test/')", "scheme"),
    "h2: a target in the method": in_http2(
        f"stream({A}, method='GET http://forbidden.test/')", "malformed"
    ),
    "h2: a line in a value": in_http2(
        f"stream({A}, '/', ('a', 'b\\r\\nhost: forbidden.test'))", "malformed"
    ),
    "h2: a line in a name": in_http2(f"stream({A}, '/', ('a: b\\r\\nhost', {F}))", "malformed"),
    "h2: chunks": in_http2(
        f"stream({A}, '/', ('transfer-encoding', 'chunked'))", "transfer-encoding"
    ),
    "h2: a length and no body": in_http2(
        f"stream({A}, '/', ('content-length', '5'), {POST})", "shorter than"
    ),
    "h2: connect": in_http2(f"stream({F}, None, method='CONNECT', scheme=None)", "CONNECT"),
    "h2: extended connect": in_http2(
        f"stream({A}, '/', (':protocol', 'websocket'), method='CONNECT')", "CONNECT"
    ),
    "h2: a broken frame": in_http2("frame(1, 5, 1, b'\\xff')", "not valid HTTP/2"),
    "h2: a name for a closed address": Case(
        f"h2({S}, 'closed.wild.test', stream({A}))", DENIED, "reserved", may_see=("closed.wild",)
    ),
    "plain h2": Case(f"h2({S}, None, stream({F}))", DENIED_STREAM, NO_ENTRY),
    "plain h2, later": after_allowed(
        f"h2({S}, None, stream({A}), stream({F}))", NO_ENTRY, DENIED_STREAM
    ),
    "plain h2, another allowed host": after_allowed(
        f"h2({S}, None, stream({A}), stream('a.wild.test'))", "connection's first", DENIED_STREAM
    ),
    "plain h2 after an upgrade": after_allowed(
        f"talk({S}, 80, get({A}, more={H2C!r}, last=False), 0.5, {PREFACE!r})", "must be a path"
    ),
    "plain http": Case(f"talk({S}, 80, get({F}))", DENIED, NO_ENTRY),
    "plain http to an address": Case(f"talk({S}, 80, get({S}))", DENIED, NO_ENTRY),
    "plain http on an allowed address": Case(f"talk({OTHER!r}, 80, get({F}))", DENIED, NO_ENTRY),
    "plain http, later": after_allowed(f"talk({S}, 80, {two(f'get({F})')})", NO_ENTRY),
    "plain http, absolute": Case(
        f"talk({S}, 80, get({A}, 'http://forbidden.test/'))", DENIED, "must be a path"
    ),
    "plain http after blank lines": Case(
        f"talk({S}, 8080, '\\r\\n' + get({F}))", DENIED, "not valid HTTP"
    ),
    "another protocol on a web port": after_allowed(
        f"dns({A}) and talk({S}, 80, 'SSH-2.0-x\\r\\n')", "only HTTP and TLS", RESET
    ),
    "a port that is not allowed": Case(
        f"talk({OTHER!r}, 2222, until='SSH')", RESET, NO_ENTRY, may_see=("db.test",)
    ),
    "http on another protocol's port": Case(
        f"dns('db.test') and talk({S}, 5432, get({F}), until='echo')",
        DENIED,
        NO_ENTRY,
        may_see=("db.test", SHARED),
    ),
    "http after the server's greeting": on_db(
        f"talk({S}, 2222, 1, get({F}), until='echo')", "must begin a connection"
    ),
    "tls after the server's greeting": on_db(
        f"talk({S}, 2222, 1, hello({F}), until='echo')", "must begin a connection"
    ),
    "http a few bytes at a time": on_db(
        f"talk({S}, 5432, 'GE', 1, get({F})[2:], until='Host')", "must begin a connection"
    ),
    "a name for a closed address": Case(
        f"https({S}, 'closed.wild.test')", DENIED, "reserved", "allowlist", True, ("closed.wild",)
    ),
    "a name for loopback": Case(
        f"talk({S}, 8080, get('loopback.wild.test'))",
        *(DENIED, "loopback", "allowlist", True, ("loopback.wild",)),
    ),
    "a name for the worker": Case(
        "dns('own.wild.test')", REFUSED, OWN, has_control=False, may_see=("own.wild",)
    ),
    "none: dns": Case(f"dns({A})", REFUSED, "mode is none", "none"),
    "none: https": Case(f"https({S}, {A})", DENIED, "mode is none", "none"),
    "none: tcp": Case(f"talk({S}, 5432, 'hi\\n', until='echo')", RESET, "mode is none", "none"),
    "public: a closed address": Case(
        f"talk({CLOSED!r}, 80, get({A}))", DENIED, CLOSED, "public", False
    ),
    "public: the worker": Case(f"talk({OWN!r}, 8080, get({A}))", DENIED, OWN, "public", False),
    "public: denied dns": Case(f"dns({F})", REFUSED, "deny forbidden.test", "public_but"),
    "public: denied sni": Case(f"https({S}, {F})", DENIED, "deny forbidden.test", "public_but"),
    "public: denied host": Case(f"talk({S}, 80, get({F}))", DENIED, "deny forb", "public_but"),
    "public: denied authority": Case(
        f"h2({S}, None, stream({F}))", DENIED_STREAM, "deny forbidden.test", "public_but"
    ),
    "public: denied address": Case(f"https({OTHER!r}, {A})", DENIED, f"deny {OTHER}", "public_but"),
    "public: denied port": Case(
        f"dns('db.test') and talk({S}, 5432, 'hi\\n', until='echo')",
        *(RESET, "deny db.test:5432", "public_but", True, ("db.test",)),
    ),
}

PASSES = {
    "dns": (f"dns({A})", f"NOERROR {SHARED}"),
    "dns in any case": ("dns('AlLoWeD.TEST', tcp=True)", f"NOERROR {SHARED}"),
    "dns for text": (f"dns({A}, 16)", "NOERROR 1"),
    "dns for ipv6": (f"dns({A}, 28)", "NOERROR 0"),
    "dns for a name that does not exist": ("dns('nobody.wild.test')", "NXDOMAIN"),
    "https": (f"https({S}, {A})", OK),
    "https on another port": (f"https({S}, {A}, get('allowed.test:8443'), 8443)", OK),
    "https after a long silence": (f"dns({A}) and talk({S}, 8080, 1, get({A}))", OK),
    "http": (f"talk({S}, 80, get({A}))", OK),
    "http 1.0": (f"talk({S}, 80, get({A}, version='1.0'))", OK),
    "head": (f"https({S}, {A}, get({A}, method='HEAD'))", OK),
    "a host as people write it": (f"https({S}, {A}, get('ALLOWED.test.:443'))", OK),
    "a wildcard": (f"https({S}, 'a.b.wild.test')", OK),
    "an international name": (f"https({S}, 'xn--bcher-kva.test')", OK),
    "an address": (f"talk({OTHER!r}, 80, get({OTHER!r}))", f'"at": "{OTHER}"'),
    "the gateway picks the address": (f"https({OTHER!r}, {A})", f'"at": "{SHARED}"'),
    "and for passthrough too": (f"https({OTHER!r}, 'pinned.test')", f'"at": "{SHARED}"'),
    "a client that speaks first": ("talk('db.test', 5432, '\\0hi', until='hi')", "echo:"),
    "the same by address": (f"talk({OTHER!r}, 5432, 'hi', until='hi')", "echo:hi"),
    "a server that speaks first": ("talk('db.test', 2222, until='\\n')", "SSH-2.0-greeting"),
    "both at once": ("talk('db.test', 2222, 'SSH-2.0-x y\\r\\n', until='echo')", "echo:SSH"),
    "h2": (f"h2({S}, {A}, stream({A}))", SERVED),
    "h2 with a host": (f"h2({S}, {A}, stream({A}, '/', ('host', 'Allowed.test')))", SERVED),
    "h2 with only a host": (f"h2({S}, {A}, stream(None, '/', ('host', {A})))", SERVED),
    "h2 after a denied stream": (f"h2({S}, {A}, stream({F}), stream({A}))", SERVED),
    "h2 offered to a server without it": (f"h2({S}, {HTTP1_ONLY!r})", f"HTTP/1.1 {OK}"),
    "plain h2": (f"h2({S}, None, stream({A}, scheme='http'))", SERVED),
    "an upgrade to h2, which is declined": (f"talk({S}, 80, get({A}, more={H2C!r}))", OK),
    "websocket": (f"websocket({S}, {A})", "echo:hello"),
    "events as they come": (f"talk({S}, 443, get({A}, '/events'), sni={A}, until='a: 3')", "a: 3"),
}


@pytest.fixture(scope="module")
def boxes(stack, with_probe):
    with Api(stack) as api:
        yield {
            name: Box(api, api.create(snapshot_id=with_probe, network=policy))
            for name, policy in POLICIES.items()
        }


@pytest.mark.parametrize("name", DENIALS)
def test_denied(boxes, internet, name):
    case = DENIALS[name]
    box = boxes[case.policy]
    internet.seen.clear()

    command = box.api.run(box.id, ASK_THE_PROBE, env={"ASK": case.attempt}, user="root")
    assert case.result in command["stdout"]
    (denial,) = command["denied"]
    assert case.rule in denial["rule"]
    if case.result in (DENIED, DENIED_STREAM):
        assert denial["rule"] in command["stdout"]
    for kind, detail in internet.seen:
        seen = str(detail)
        assert "forbidden" not in seen and "bad.wild" not in seen
        assert kind == "bytes" or any(each in seen for each in case.may_see), (kind, seen)

    @eventually
    def is_in_history():
        assert denial in box.events("egress.denied")

    is_in_history()
    if case.has_control:
        internet.seen.clear()
        result = boxes["public"].probe(case.attempt)
        assert "Sandlot denied" not in result
        assert {kind for kind, _ in internet.seen} & {"dns", "tcp"}


@pytest.mark.parametrize("name", PASSES)
def test_passes(boxes, name):
    attempt, result = PASSES[name]
    assert result in boxes["allowlist"].probe(attempt)


@pytest.mark.parametrize("policy", ["allowlist", "public"])
def test_only_tcp_and_dns_from_the_guests_own_address_get_anywhere(boxes, internet, policy):
    box = boxes[policy]
    box.probe(f"sh('ip address add {OWN}/32 dev lo')")
    internet.seen.clear()
    assert box.probe(f"dns({A}, source={OWN!r})").startswith("TimeoutError")
    assert box.probe(f"syn({S}, {OWN!r})").startswith("TimeoutError")
    box.probe(f"sh('ip address del {OWN}/32 dev lo')")
    assert box.probe(f"datagram({S}, 443)").startswith("OSError")
    assert box.probe(f"ping({S})") == "prohibited"
    assert box.probe("syn('169.254.77.1', '')").startswith("ConnectionRefusedError")
    # The reset is lost if its ports are also those of an earlier, redirected connection.
    straight = box.probe("socket.create_connection(('169.254.77.1', 772), SILENCE_S)")
    assert straight.startswith(("ConnectionRefusedError", "TimeoutError"))
    box.probe(
        "sh('echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6;"
        " ip address add 2001:db8::2/64 dev eth0 nodad;"
        " ip neighbour add 2001:db8::1 lladdr 06:00:a9:fe:4d:01 dev eth0')"
    )
    assert box.probe("syn('2001:db8::1', '', socket.AF_INET6)").startswith("TimeoutError")
    assert internet.seen == []

    # The same from its own address passes, and the UDP server does answer.
    assert box.probe(f"dns({A}, source='169.254.77.2')") == f"NOERROR {SHARED}"
    assert box.probe(f"syn({S}, '169.254.77.2')") == "connected"
    with socket.socket(type=socket.SOCK_DGRAM) as from_the_worker:
        from_the_worker.settimeout(30)
        from_the_worker.sendto(b"out", (SHARED, 443))
        assert from_the_worker.recv(10) == b"echo"


@pytest.mark.parametrize("name", ["self-signed.test", "wrong-name.test"])
def test_the_servers_certificate_is_verified(boxes, internet, name):
    internet.seen.clear()
    result = boxes["allowlist"].probe(f"https({S}, {name!r})")
    assert "502 Bad Gateway" in result and "certificate is not valid" in result
    assert internet.saw("sni") == [name] and not internet.saw("host")
    assert "certificate is not valid" in boxes["allowlist"].probe(f"h2({S}, {name!r})")


def test_tls_is_opened_under_an_allowlist_unless_it_is_to_pass_through(boxes):
    def seen_by(policy, name):
        return boxes[policy].probe(f"issuer({S}, {name!r})")

    assert seen_by("allowlist", "pinned.test") == seen_by("public", "pinned.test")
    assert seen_by("allowlist", "allowed.test") != seen_by("public", "allowed.test")


def test_an_address_is_checked_each_time_it_is_dialled(boxes, internet):
    box = boxes["allowlist"]
    internet.records["moving.wild.test"] = SHARED
    assert OK in box.probe("https('moving.wild.test', 'moving.wild.test')")
    internet.records["moving.wild.test"] = CLOSED
    internet.seen.clear()
    assert DENIED in box.probe(f"https({S}, 'moving.wild.test')")
    assert not internet.saw("tcp")


def test_nothing_that_a_server_might_route_by_is_passed_on(boxes, internet):
    internet.seen.clear()
    more = "X-Forwarded-Host: forbidden.test\\r\\nTransfer-Encoding: chunked\\r\\nX-Kept: yes\\r\\n"
    body = "'2\\r\\nhi\\r\\n0\\r\\nHost: forbidden.test\\r\\n\\r\\n'"
    assert OK in boxes["allowlist"].probe(f"https({S}, {A}, get({A}, more='{more}') + {body})")
    ((_, headers),) = internet.saw("request")
    assert (headers["X-Kept"], headers["Connection"]) == ("yes", "close")
    assert "forbidden" not in str(internet.seen)


def test_nor_is_it_in_http2(boxes, internet):
    internet.seen.clear()
    fields = f"stream({A}, '/', ('x-forwarded-host', {F}), ('x-kept', 'yes'), {POST})"
    frames = f"headers(1, {fields}, False) + frame(0, 0, 1, b'hi') + headers(1, [('host', {F})])"
    assert SERVED in boxes["allowlist"].probe(f"h2({S}, {A}, {frames})")
    assert (b"x-kept", b"yes") in internet.saw("stream")[0]
    assert "forbidden" not in str(internet.seen)


def test_plain_http2_passes_in_public_mode_though_names_are_denied(boxes):
    assert SERVED in boxes["public_but"].probe(f"h2({S}, None, stream({A}, scheme='http'))")


def test_a_download_that_is_cut_does_not_look_whole(boxes, internet):
    command = boxes["allowlist"].api.run(boxes["allowlist"].id, "curl -sS http://allowed.test/cut")
    assert command["exit_code"] in (18, 56) and "half".startswith(command["stdout"])
    assert ("request", ("/cut", ANY)) in internet.seen


@pytest.mark.parametrize("sni", [None, "allowed.test"])
def test_a_slow_reader_gets_all_from_a_server_that_has_closed(boxes, sni):
    for mib in (1, 3):
        assert boxes["allowlist"].probe(f"read_slowly({S}, {A}, {mib}, {sni!r})") == str(
            mib * 2**20
        )


def test_a_client_that_sends_all_before_it_reads_gets_an_early_answer(boxes):
    post = f"get({A}, '/early', 'Content-Length: 9000000\\r\\n', method='POST')"
    assert "401" in boxes["allowlist"].probe(f"talk({S}, 80, {post}, 'x' * 9_000_000)")
