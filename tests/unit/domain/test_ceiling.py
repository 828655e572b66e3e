from ipaddress import IPv4Address
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandlot_shared.domain.egress.ceiling import Bounds
from sandlot_shared.domain.egress.rules import Rules
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.sandbox.commands import Confine
from sandlot_shared.protocol.wire import NO_NETWORK, Ceiling, Injection, NetworkPolicy
from tests.unit.domain.model import Model

LISTS = {"code": ["git.a.test:22", "*.b.test"]}
HOSTS = (
    "a.test",
    "*.a.test",
    "git.a.test",
    "*.git.a.test",
    "x.b.test",
    "192.0.2.0/24",
    "192.0.2.7",
)
ENTRIES = st.lists(
    st.sampled_from(["@code", *map("".join, product(HOSTS, ("", ":22", ":80", ":443")))]),
    max_size=5,
    unique=True,
).map(tuple)
NAMES = ("a.test", "git.a.test", "x.a.test", "x.git.a.test", "x.b.test", "y.b.test", "xa.test")
TARGETS = list(
    product((*NAMES, IPv4Address("192.0.2.7"), IPv4Address("192.0.2.8")), (22, 80, 443, 8080))
)


def reached(policy):
    rules = Rules(policy, LISTS)
    return {each for each in TARGETS if not rules.denial(*each)}


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(ENTRIES, ENTRIES, ENTRIES, ENTRIES, st.sampled_from(["allowlist", "public"]))
def test_a_narrowed_policy_reaches_just_what_both_allow(most, allow, passthrough, deny, mode):
    bounds = Bounds(Ceiling(mode="allowlist", allow=most), LISTS)
    policy = NetworkPolicy(mode, allow, deny, passthrough)
    narrowed = bounds.narrow_network(policy)
    assert reached(narrowed) == reached(policy) & reached(NetworkPolicy("allowlist", most))
    bounds.check_network(narrowed)


def test_an_exception_to_a_deny_does_not_spread_to_the_ceilings_entries():
    bounds = Bounds(Ceiling(mode="allowlist", allow=("a.test", "x.b.test")), LISTS)
    policy = NetworkPolicy("public", ("192.0.2.7",), ("a.test",), allow_wins=True)
    assert {host for host, _ in reached(bounds.narrow_network(policy))} == {"x.b.test"}


def test_a_secret_is_not_kept_for_a_host_that_is_lost():
    inject = Injection("a.test", "kept"), Injection("x.b.test", "lost")
    policy = NetworkPolicy("allowlist", ("a.test", "x.b.test"), inject=inject)
    narrowed = Bounds(Ceiling(mode="allowlist", allow=("a.test",)), {}).narrow_network(policy)
    assert narrowed.inject == inject[:1]


def test_a_deleted_list_in_a_ceiling_allows_nothing():
    bounds = Bounds(Ceiling(mode="allowlist", allow=("@gone",)), LISTS)
    assert not reached(bounds.narrow_network(NetworkPolicy("public")))
    with pytest.raises(RequestError, match="@code is beyond the ceiling"):
        bounds.check_network(NetworkPolicy("allowlist", ("@code",)))


def test_every_port_becomes_the_ceilings_ports_but_not_the_interpreters():
    bounds = Bounds(Ceiling(public_ports=[80, 49999]), {})
    assert bounds.narrow_ports((0,)) == (80,)
    assert bounds.narrow_ports((81, 49999)) == (49999,)


def test_a_tenant_can_neither_cancel_nor_forestall_the_narrowing():
    bounds = Bounds(Ceiling(mode="none"), {})
    model = Model(network=NetworkPolicy("public")).running()
    model.request("pause")
    own = model.request("network", network=NO_NETWORK)
    for operation_id in ("opceiling", "opagain"):
        model.apply(Confine(operation_id, bounds.narrow_network, bounds.narrow_ports))
    model.cancel(own)
    with pytest.raises(RequestError, match="cannot be canceled"):
        model.cancel("opceiling")
    model.report()
    model.report()
    assert (model.sandbox.spec.network, model.sandbox.operations) == (NO_NETWORK, ())
