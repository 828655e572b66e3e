"""The pure rules. Metadata and private addresses are tried here, where no packet is sent."""

from ipaddress import IPv4Address

import msgspec
import pytest

from sandlot_shared.domain.egress.addresses import blocked_reason, parse_ranges
from sandlot_shared.domain.egress.entries import BadEntry, parse_entry, parse_host
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.domain.egress.validation import normalize_policy
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol.wire import NetworkPolicy

LISTS = {"python": ["packages.example.com", "files.example.net"]}


def normal(**policy):
    return normalize_policy(msgspec.convert(policy, NetworkPolicy), LISTS)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (" Example.COM. ", "example.com"),
        ("https://example.com/", "example.com"),
        ("HTTP://example.com:8080", "example.com:8080"),
        ("example.com/", "example.com"),
        ("example.com.:22", "example.com:22"),
        ("ssh://example.com:22", "example.com:22"),
        ("*.Bücher.example", "*.xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("_ldap._tcp.example.com", "_ldap._tcp.example.com"),
        ("1password.com", "1password.com"),
        ("192.0.2.1/32:443", "192.0.2.1:443"),
        ("http://192.0.2.1/", "192.0.2.1"),
        ("0.0.0.0/0", "0.0.0.0/0"),
    ],
)
def test_an_entry_means_what_a_person_meant(written, meant):
    assert str(parse_entry(written)) == meant


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("", "no host"),
        ("*", "public"),
        ("*example.com", "wildcard"),
        ("a.*.example.com", "wildcard"),
        (".example.com", r"\*\.example\.com"),
        ("a..example.com", "labels"),
        ("x" * 64 + ".com", "labels"),
        ("a.com, b.com", "of its own"),
        ("https://example.com/simple", "path"),
        ("example.com/simple", "path"),
        ("git@example.com", "user"),
        ("ssh://example.com", "port"),
        ("example.com:", "port"),
        ("example.com:65536", "port"),
        ("example.com:https", "port"),
        ("192.0.2.256", "not an address"),
        ("192.0.2", "not an address"),
        ("192.0.2.01", "not an address"),
        ("192.0.2.1/24", "192.0.2.0/24"),
        ("*.192.0.2.1", "labels"),
        ("[2001:db8::1]:443", "IPv6"),
        ("::/0", "IPv6"),
    ],
)
def test_a_mistyped_entry_is_refused_with_its_cause(written, cause):
    with pytest.raises(BadEntry, match=cause):
        parse_entry(written)


def inject(**rule):
    return [{"host": "a.test", "secret": "key", **rule}]


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [
        ({"mode": "none", "allow": ["a.test"]}, "mode: is none"),
        ({"allow": ["a.test", "a b"]}, r"allow\[1\]"),
        ({"allow": ["@pyton"]}, "@python"),
        ({"allow": ["b.test"], "inject": inject()}, "not allowed"),
        ({"passthrough": ["a.test"], "inject": inject()}, "passthrough"),
        ({"inject": inject()}, "allow its host too"),
        ({"mode": "none", "inject": inject()}, "mode: is none"),
        ({"mode": "public", "inject": inject(host="*.test")}, "one host"),
        ({"mode": "public", "inject": inject(header="HOST")}, "cannot carry"),
        ({"mode": "public", "inject": inject(header="A\r\nB")}, "cannot carry"),
        ({"mode": "public", "inject": inject(prefix="a\n")}, "printable"),
        ({"mode": "public", "inject": inject(basic_user="a:b")}, "colon"),
        ({"mode": "public", "inject": inject() + inject(host="A.test")}, "twice"),
    ],
)
def test_a_policy_that_cannot_mean_anything_is_refused(policy, complaint):
    with pytest.raises(RequestError, match=complaint):
        normal(**policy)


@pytest.mark.parametrize(
    ("host", "port", "allow"),
    [
        ("a.test", 80, None),
        ("a.test", 443, None),
        ("a.test", 22, "a.test:22"),
        ("x.a.test", 443, "x.a.test"),
        ("x.y.b.test", 443, None),
        ("b.test", 443, "b.test"),
        ("xb.test", 443, "xb.test"),
        ("db.test", 5432, None),
        ("db.test", None, None),
        ("db.test", 443, "db.test"),
        ("packages.example.com", 443, None),
        ("192.0.2.7", 9, None),
        ("192.0.3.7", 443, "192.0.3.7:443"),
    ],
)
def test_the_entry_that_a_denial_names_lets_it_through(host, port, allow):
    entries = ["a.test", "*.b.test", "db.test:5432", "@python", "192.0.2.0/24"]
    denial = Rules(normal(allow=entries), LISTS).denial(parse_host(host), port)
    assert (denial and denial.allow) == allow
    if allow:
        assert Rules(normal(allow=[allow]), LISTS).denial(parse_host(host), port) is None


def test_deny_wins_and_covers_every_port_unless_it_names_one():
    rules = Rules(normal(allow=["a.test:22", "b.test"], deny=["a.test", "b.test:80"]), {})
    assert rules.denial("a.test", 22).rule == "deny a.test"
    assert rules.denial("b.test", 80).allow is None
    assert rules.denial("b.test", 443) is rules.denial("b.test", None) is None


@pytest.mark.parametrize(
    "address",
    [
        *("169.254.169.254", "169.254.170.2", "168.63.129.16", "100.100.100.200", "192.0.0.192"),
        *("127.0.0.1", "127.255.255.254", "0.0.0.0", "10.0.0.1", "172.31.255.255", "192.168.0.1"),
        *("198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
    ],
)
def test_an_address_that_is_not_public_needs_the_operator(address):
    assert address in blocked_reason(IPv4Address(address), parse_ranges("203.0.113.0/24"))
    assert blocked_reason(IPv4Address(address), parse_ranges(f"203.0.113.0/24, {address}")) is None


@pytest.mark.parametrize("address", ["9.255.255.255", "172.32.0.0", "100.128.0.0", "169.255.0.0"])
def test_a_public_address_is_in_reach_unless_it_is_the_workers_own(address):
    assert blocked_reason(IPv4Address(address), []) is None
    assert "own" in blocked_reason(IPv4Address(address), [], is_own=True)
